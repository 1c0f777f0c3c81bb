import torch
from torch import Tensor

from ..layouts import Weight

ROWS = 4096  # Bounds the table of scores.


def nearest_code(vectors: Tensor, codebook: Weight, out: Tensor) -> None:
    """For each float32 vector, the first code at the least Euclidean distance. `codebook` is from `pack_codebook`."""
    assert codebook.bias is not None
    whole = torch.compiler.is_exporting()  # Splitting would fix the graph's batch size.
    for part, codes in [(vectors, out)] if whole else zip(vectors.split(ROWS), out.split(ROWS), strict=True):
        codes.copy_(torch.addmm(codebook.bias, part, codebook.data.T).argmax(1))
