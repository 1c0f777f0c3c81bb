import triton
import triton.language as tl
from torch import Tensor

from ..formats import GROUP
from ..layouts import Stream, Weight
from .endings import store_stream
from .launch import require_contiguous
from .plans import part_width


@triton.jit(do_not_specialize=["capacity", "width"])
def start_stream_kernel(
    tokens_ptr,
    positions_ptr,
    table_ptr,
    norm_ptr,
    residual_ptr,
    normed_ptr,
    squares_ptr,
    capacity,
    width,
    vocabulary,
    stored,
    size,
    PART: tl.constexpr,
    GROUP: tl.constexpr,
):
    row, group = tl.program_id(0), tl.program_id(1)
    sequence = row // width
    token = tl.load(tokens_ptr + sequence * capacity + tl.load(positions_ptr + sequence) + row % width)
    token = tl.minimum(tl.maximum(token, 0), vocabulary - 1).to(tl.int64)
    y = tl.load(table_ptr + (group * stored + token) * GROUP + tl.arange(0, GROUP)[None, :]).to(tl.float32)
    m = row + tl.zeros([1, 1], tl.int32)
    store_stream(y, m, m >= 0, group * GROUP, residual_ptr, norm_ptr, normed_ptr, squares_ptr, size, PART, False)


def start_stream(tokens: Tensor, positions: Tensor, table: Weight, norm: Tensor, stream: Stream) -> None:
    """Not chained: it waits for the last pass to end, so the kernels after it may read `positions` at once."""
    require_contiguous(tokens=tokens, positions=positions, norm=norm)
    (rows, size), (groups, stored, _) = stream.residual.shape, table.data.shape
    start_stream_kernel[rows, groups](
        *(tokens, positions, table.data, norm, stream.residual, stream.normed, stream.scratch),
        *(tokens.shape[1], rows // len(positions), table.outputs, stored, size, part_width(size), GROUP),
        num_warps=1,
    )
