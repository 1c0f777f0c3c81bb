"""How many sequences fit in memory at once."""

import psutil
import torch
from cov_kernels import PAGE

from .model import Model

USABLE = 0.9  # Of the free memory. The rest is for the allocator's rounding, for graphs and for the tokenizer.


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    total_free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(total_free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def largest_batch(model: Model, length: int, shared: int, free: int) -> int:
    """For sequences that grow to `length` and share their first `shared` positions. At least 1."""
    config, pages, lent = model.config, -(-length // PAGE), shared // PAGE * model.shares_pages
    queries, page = config.heads * config.head_size, PAGE * model.position_bytes()
    row = 4 * (2 * config.hidden + 4 * queries + config.mlp)  # A row's activations, at most.
    decoding_row = row + 4 * (config.vocabulary + pages * queries)  # With its logits, and its attention page by page.
    left = USABLE * free - model.prefill_rows * row - lent * page
    return max(1, int(left // ((pages - lent) * page + decoding_row)))
