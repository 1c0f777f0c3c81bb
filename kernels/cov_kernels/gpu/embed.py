import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Weight
from .launch import require_contiguous


@triton.jit(do_not_specialize=["capacity", "width"])
def embed_kernel(
    tokens_ptr, positions_ptr, table_ptr, out_ptr, capacity, width, vocabulary, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    sequence = row // width
    token = tl.load(tokens_ptr + sequence * capacity + tl.load(positions_ptr + sequence) + row % width)
    token = tl.minimum(tl.maximum(token, 0), vocabulary - 1).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    vector = tl.load(table_ptr + token * SIZE + columns, columns < SIZE)
    tl.store(out_ptr + row * SIZE + columns, vector.to(tl.float32), columns < SIZE)


def embed(tokens: Tensor, positions: Tensor, table: Weight, out: Tensor) -> None:
    require_contiguous(tokens=tokens, positions=positions, out=out)
    rows, size = out.shape
    width, block = rows // len(positions), triton.next_power_of_2(size)
    embed_kernel[(rows,)](tokens, positions, table.data, out, tokens.shape[1], width, table.outputs, size, block)
