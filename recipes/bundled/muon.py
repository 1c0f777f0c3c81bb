"""Training from scratch with Muon, which needs far fewer steps than AdamW on models this small."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from cov_engine.training.loop import DrawBatch, Plan, fit

NARROWEST = 16  # Input and output layers are narrower; orthogonal updates suit hidden layers only.


class _Filters(nn.Module):
    """Keeps a convolution's weight as a matrix, the only shape that torch's Muon takes."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, matrix: Tensor) -> Tensor:
        filters, channels, height, width = self.shape
        return matrix.view(filters, height, width, channels).permute(0, 3, 1, 2)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight.permute(0, 2, 3, 1).flatten(1).contiguous()


def fit_with_muon(objective: nn.Module, draw_batch: DrawBatch, plan: Plan, checkpoints: Path) -> None:
    layers = [
        module
        for module in objective.modules()
        if isinstance(module, nn.Conv2d | nn.Linear) and min(module.weight.shape[:2]) >= NARROWEST
    ]
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
    for layer in convolutions:
        parametrize.register_parametrization(layer, "weight", _Filters(layer.weight.shape), unsafe=True)
    matrices = {p for layer in layers for p in layer.parameters() if p.ndim == 2}
    trainable = [p for p in objective.parameters() if p.requires_grad]
    muon = torch.optim.Muon(
        [p for p in trainable if p in matrices], plan.learning_rate, plan.weight_decay, adjust_lr_fn="match_rms_adamw"
    )
    adamw = plan.adamw([p for p in trainable if p not in matrices])
    fit(objective, draw_batch, plan, checkpoints, [muon, adamw])
    for layer in convolutions:
        parametrize.remove_parametrizations(layer, "weight")
        layer.weight.data = layer.weight.data.contiguous()
