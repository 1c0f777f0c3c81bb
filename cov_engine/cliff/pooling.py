"""RoIAlign (14x14, aligned, adaptive sampling) at the 7x7 even bins alone, as weighted sums of feature rows."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .boxes import STRIDE

BINS = 7


def even_bins(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Where each bin starts, [boxes, 2, BINS], and its size, [boxes, 2, 1]: in pixels, x then y."""
    size = (boxes[:, 2:] - boxes[:, :2])[..., None] / (2 * BINS)
    return boxes[:, :2, None] + size * torch.arange(0, 2 * BINS, 2, device=boxes.device), size


@dataclass(frozen=True)
class Taps:
    """The cells that each bin reads, and their weights. Those of bin i lie from offsets[i] to offsets[i + 1]."""

    cells: Tensor
    weights: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, boxes: Tensor, height: int, width: int) -> "Taps":
        """The boxes must lie in the picture and have an area. Then a bin's weights sum to 1, and a bias commutes."""
        start, size = (part[..., None] / STRIDE for part in even_bins(boxes))
        counts = size.ceil()
        # The longest box there can be bounds the samples in a bin, with no need to wait for the device.
        steps = torch.arange(-(-max(height, width) // (2 * BINS)) + 1, device=boxes.device)
        samples = (start - 0.5 + (steps[:-1] + 0.5) * size / counts).clamp_(min=0)
        samples[:, 0].clamp_(max=width - 1)
        samples[:, 1].clamp_(max=height - 1)
        # Bilinear weights are a product of one for each axis. Samples are at most a cell apart, so n touch n + 1 cells.
        cells = samples[..., :1].floor() + steps
        shares = (1 - (samples[..., None, :] - cells[..., None]).abs_()).clamp_(min=0)
        weights = (shares * ((steps[:-1] < counts) / counts)[..., None, :]).sum(-1)

        (xs, ys), (of_x, of_y) = cells.long().unbind(1), weights.unbind(1)
        weights = (of_y[:, :, None, :, None] * of_x[:, None, :, None, :]).flatten()
        cells = (ys[:, :, None, :, None] * width + xs[:, None, :, None, :]).flatten()
        used = weights.nonzero()[:, 0]
        firsts = torch.arange(0, len(weights) + 1, len(steps) ** 2, device=boxes.device)
        return cls(cells[used], weights[used], torch.searchsorted(used, firsts))

    def pool(self, features: Tensor) -> Tensor:
        """[1, channels, height, width] to [boxes, channels, BINS, BINS], both channels last."""
        rows = features.permute(0, 2, 3, 1).flatten(0, 2)
        bins = functional.embedding_bag(
            self.cells, rows, self.offsets[:-1], mode="sum", per_sample_weights=self.weights.to(rows.dtype)
        )
        return bins.view(-1, BINS, BINS, rows.shape[1]).permute(0, 3, 1, 2)
