"""The detector against the plain eager transcription, whole and stage by stage, on random weights.

python benchmarks/detector.py [--device cuda] [--precision fp32 fp16] [--kernels]
"""

import argparse
from statistics import median

import torch

from cov_engine import Detector
from cov_engine.bench.measurement import clock
from cov_engine.cliff.timing import contests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--precision", nargs="+", default=["fp32"])
    parser.add_argument("--stages", nargs="+", default=["whole", "head", "backbone", "proposals", "res5"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kernels", action="store_true", help="also list where the last precision's time goes")
    args = parser.parse_args()
    model = Detector.random("cpu", "torch").model
    print(f"{'precision':10}{'stage':10}{'ours, ms':>12}{'plain, ms':>12}{'ratio':>8}")
    for precision in args.precision:
        detector = Detector(model, args.device, precision=precision)
        runs = contests(detector)
        for stage in args.stages:
            seconds = {runs[stage].ours: [], runs[stage].plain: []}
            for _ in range(1 + args.repeats):  # In turns, so that both meet the same machine.
                for run, times in seconds.items():
                    start = clock(detector.device)
                    run()
                    times.append(clock(detector.device) - start)
            ours, plain = (1000 * median(times[1:]) for times in seconds.values())
            print(f"{precision:10}{stage:10}{ours:12.2f}{plain:12.2f}{plain / ours:8.2f}", flush=True)
    if args.kernels:
        with torch.profiler.profile() as profile:
            runs["whole"].ours()
        column = "self_cpu_time_total" if detector.device.type == "cpu" else "self_device_time_total"
        for event in sorted(profile.key_averages(), key=lambda event: -getattr(event, column))[:24]:
            print(f"{getattr(event, column) / 1000:9.2f} ms {event.count:5} x {event.key[:90]}")


if __name__ == "__main__":
    main()
