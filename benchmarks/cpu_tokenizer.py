"""The VQGAN in LVM's shape, with random weights: the `cpu` backend beside channels-last PyTorch, turn by turn."""

import copy
from functools import partial
from statistics import median

import torch
from cov_kernels import load_operators

from cov_engine.bench.measurement import timed
from cov_engine.bench.models import vqgan
from cov_engine.diffusion.fusing import fuse

CPU = torch.device("cpu")


@torch.inference_mode()
def main():
    model = vqgan(CPU)
    sides = [fuse(copy.deepcopy(model), load_operators(backend, CPU)) for backend in ("cpu", "torch")]
    for part, given in (("encoder", torch.rand(1, 3, 256, 256)), ("decoder", torch.randn(1, 64, 16, 16))):
        calls = [partial(getattr(side, part), given) for side in sides]
        found, expected = (call() for call in calls)
        turns = [[timed(call, CPU, 1)[0] for call in calls] for _ in range(5)]
        ours, theirs = map(median, zip(*turns, strict=True))
        error = (found - expected).abs().max() / expected.abs().max()
        print(f"{part}: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.1f}x; they differ by {error:.0e}")


if __name__ == "__main__":
    main()
