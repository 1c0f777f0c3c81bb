"""Weights in 8 and 4 bits: each group of a row's inputs has small codes and one scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BITS = {"int8": 8, "fp8": 8, "int4": 4}
GROUP = 128
FP8_LARGEST = 448
FP8_TOP = 16  # The code of a group's largest weight. With 448, small weights would get subnormal float16 scales.
INT4_SHRINKS = (1.0, 0.93, 0.86, 0.79)  # With 16 levels it pays to clip a group's largest weights.


def grouped(matrix: Tensor, group: int = GROUP) -> Tensor:
    """[outputs, groups, group], padded with zeros."""
    spare = -matrix.shape[1] % group
    return (pad(matrix, (0, spare)) if spare else matrix).unflatten(1, (-1, group))


def quantise(matrix: Tensor, format: str, group: int = GROUP) -> tuple[Tensor, Tensor]:
    """Codes [outputs, groups, group], int8 or float8, and scales [outputs, groups] of the matrix's type."""
    values = grouped(matrix, group).float()

    def rounded(scales: Tensor) -> tuple[Tensor, Tensor]:
        scales = scales.to(matrix.dtype)
        ratios = values / scales.masked_fill(scales == 0, 1)
        if format == "fp8":
            return ratios.clamp_(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn), scales
        most = 2 ** (BITS[format] - 1)
        return ratios.round_().clamp_(-most, most - 1).to(torch.int8), scales

    low, high = values.amin(2, keepdim=True), values.amax(2, keepdim=True)
    if format == "fp8":
        codes, scales = rounded(torch.maximum(-low, high) / FP8_TOP)
    elif format == "int8":
        codes, scales = rounded(torch.maximum(-low, high) / 127)
    else:
        # The largest weight takes the code -8, whatever its sign, so that all 16 codes are of use.
        largest = torch.where(-low > high, low, high)
        tried = [largest * (shrink / -8) for shrink in INT4_SHRINKS]
        errors = [(torch.mul(*rounded(each)) - values).square_().sum(2, keepdim=True) for each in tried]
        codes, scales = rounded(torch.cat(tried, 2).gather(2, torch.cat(errors, 2).argmin(2, keepdim=True)))
    return codes, scales[..., 0]


def to_words(codes: Tensor, format: str) -> Tensor:
    """int16 [..., group x bits / 16]. Field f of word w is the group's code f x words + w; int4's have 8 added."""
    bits = BITS[format]
    fields = (codes + 8 if format == "int4" else codes).view(torch.uint8).short().chunk(16 // bits, -1)
    words = fields[0].clone()
    for index, field in enumerate(fields[1:], 1):
        words |= field << index * bits
    return words


def dequantise(words: Tensor, scales: Tensor, format: str) -> Tensor:
    """The float32 matrix, with the padding of its last group."""
    bits = BITS[format]
    fields = torch.cat([(words >> shift & 2**bits - 1).byte() for shift in range(0, 16, bits)], -1)
    codes = fields.view(torch.float8_e4m3fn if format == "fp8" else torch.int8).float()
    return ((codes - 8 if format == "int4" else codes) * scales[..., None]).flatten(1)
