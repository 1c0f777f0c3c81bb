"""The decoder beside llama.cpp on the CPU: the same random weights and threads, `window=1`, turn by turn in one run.

Every call has a new prompt, so nothing is cached from an earlier one. Read bandwidth is measured before and after each
of our calls, because on a virtual machine it changes from minute to minute.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import torch
from cov_kernels.cpu import zeros
from llama_cpp_peer import Peer, write_ggufs

from cov_engine.bench.measurement import timed
from cov_engine.bench.models import new_prompts, open_decoder, open_weights
from cov_engine.bench.report import table
from cov_engine.bench.sentences import SENTENCES
from cov_engine.devices import Precision
from cov_engine.lvm.config import SHAPES
from cov_engine.lvm.sampling import Sampling

CPU = torch.device("cpu")
PEERS = {"fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
HEADER = [
    "tokens",
    "format",
    "ours s",
    "prefill s",
    "llama.cpp s",
    "prefill s",
    "ratio",
    "GB/s",
    "of read",
    "batch s",
    "gain",
]


def compare(args, precision, folder):
    decoder = open_decoder(args.shape, CPU, "cpu", Precision(precision, args.cache_precision))
    peer = Peer(folder / f"{PEERS[precision]}.gguf", args.flash) if args.peer else None
    memory = zeros((2**27,), torch.float32).fill_(1)

    def bandwidth():
        return memory.nbytes / min(timed(memory.sum, CPU, 3))

    def ours(sentence, batch):
        before = bandwidth()
        run = decoder.run(new_prompts(sentence, batch, 8192), sentence.new, Sampling(), 1)
        cached = (sentence.prompt + sentence.new / 2) * decoder.model.position_bytes()
        rate = sentence.new * (decoder.model.streamed_bytes() + cached) / run.decode_seconds
        seconds = (run.prefill_seconds + run.decode_seconds) / batch
        return seconds, run.prefill_seconds, rate / 1e9, 2 * rate / (before + bandwidth())

    decoder.generate(torch.randint(8192, (1, 64)), 2)
    if peer:
        peer.time(torch.randint(8192, (1, 64)), 2)
    for sentence in (SENTENCES[name] for name in args.sentences):
        alone, theirs, batched = [], [], []
        for _ in range(args.repeats):
            alone.append(ours(sentence, 1))
            if peer:
                theirs.append(peer.time(new_prompts(sentence, 1, 8192), sentence.new))
            if args.batch:
                batched.append(ours(sentence, args.batch)[0])
        seconds, prefill, rate, share = map(median, zip(*alone, strict=True))
        total, first = (median(map(sum, theirs)), median(run[0] for run in theirs)) if theirs else (0, 0)
        yield [
            *(f"{sentence.prompt} + {sentence.new}", precision, f"{seconds:.2f}", f"{prefill:.2f}"),
            *((f"{total:.2f}", f"{first:.2f}", f"{total / seconds:.2f}x") if theirs else ("", "", "")),
            *(f"{rate:.0f}", f"{share:.0%}"),
            *((f"{median(batched):.2f}", f"{seconds / median(batched):.2f}x") if batched else ("", "")),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="lvm-300m", choices=SHAPES)
    parser.add_argument("--precisions", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--sentences", nargs="+", default=list(SENTENCES), choices=SENTENCES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch", type=int, help="also time a batch of this size with one example chain, per sentence")
    parser.add_argument("--cache-precision", choices=["fp8"], help="for our side only")
    parser.add_argument("--flash", action="store_true", help="give llama.cpp its flash attention")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="time only our side")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the GGUF files for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(args.keep or temporary) / args.shape
        folder.mkdir(parents=True, exist_ok=True)
        if args.peer:
            write_ggufs(open_weights(args.shape, CPU), folder)
        rows = [row for precision in args.precisions for row in compare(args, precision, folder)]
    print(f"{args.shape}, {torch.get_num_threads()} threads, median of {args.repeats}\n\n{table(HEADER, rows)}")


if __name__ == "__main__":
    main()
