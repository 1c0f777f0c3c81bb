"""One program holds a row's logits in registers. Top-k and top-p find their cutoffs by bisection, with no sort."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import require_contiguous


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _cutoff(ranks, weights, wanted):
    """The highest rank at which the weights from that rank up reach `wanted`, found bit by bit."""
    cutoff = tl.zeros([], tl.uint32)
    bit = tl.full([], 0x80000000, tl.uint32)
    for _ in range(32):
        reached = tl.sum(tl.where(ranks >= (cutoff | bit), weights, 0.0), 0) >= wanted
        cutoff = tl.where(reached, cutoff | bit, cutoff)
        bit = bit >> 1
    return cutoff


@triton.jit(do_not_specialize=["width"])
def sample_kernel(
    logits_ptr, positions_ptr, seeds_ptr, settings_ptr, out_ptr, vocabulary, num_codes, width, BLOCK: tl.constexpr
):
    row = tl.program_id(0)
    sequence = row // width
    codes = tl.arange(0, BLOCK)
    inside = codes < num_codes
    logits = tl.load(logits_ptr + row.to(tl.int64) * vocabulary + codes, inside, other=float("-inf"))
    finite = tl.sum((tl.abs(logits) < float("inf")).to(tl.int32), 0) == num_codes
    temperature = tl.load(settings_ptr + sequence * 3)
    top_k = tl.load(settings_ptr + sequence * 3 + 1)
    top_p = tl.load(settings_ptr + sequence * 3 + 2)

    scores = logits
    if temperature > 0:
        scaled = (logits - tl.max(logits, 0)) / temperature
        # Unsigned integers in the floats' order, with both zeros alike.
        bits = tl.where(logits == 0, 0.0, logits).to(tl.int32, bitcast=True)
        ranks = (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)
        allowed = inside
        if (top_k >= 1) & (top_k < num_codes):
            allowed = allowed & (ranks >= _cutoff(ranks, inside.to(tl.float32), top_k))
        if top_p < 1:
            shares = tl.where(allowed, tl.exp(scaled), 0.0)
            allowed = allowed & (ranks >= _cutoff(ranks, shares, top_p * tl.sum(shares, 0)))

        seed = tl.load(seeds_ptr + sequence)
        place = tl.load(positions_ptr + sequence) + row % width + 1
        key = _mix(_mix((seed + 0x3C6EF372).to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
        key = _mix(key + place.to(tl.uint32))
        random = _mix(_mix((codes + 0x3C6EF372).to(tl.uint32)) ^ key)
        uniform = ((random >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
        scores = tl.where(allowed, scaled - tl.log(-tl.log(uniform)), float("-inf"))
    tl.store(out_ptr + row, tl.where(finite, tl.argmax(scores, 0), -1))


def sample(logits: Tensor, num_codes: int, positions: Tensor, seeds: Tensor, settings: Tensor, out: Tensor) -> None:
    require_contiguous(logits=logits, positions=positions, seeds=seeds, settings=settings, out=out)
    rows, vocabulary = logits.shape
    block = triton.next_power_of_2(num_codes)
    sample_kernel[(rows,)](
        *(logits, positions, seeds, settings, out, vocabulary, num_codes, rows // len(positions), block),
        num_warps=max(1, min(32, block // 512)),
    )
