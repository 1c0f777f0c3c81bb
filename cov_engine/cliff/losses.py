"""The terms of the detector's loss on one photo, unweighted."""

import torch
from cov_kernels import Operators
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from .boxes import REGION_WEIGHTS, encode
from .head import DRAWS, DiffusionHead, class_logits
from .schedule import STEPS, add_noise

ANCHORS = 256


def sample(positive: Tensor, negative: Tensor, count: int, share: float) -> tuple[Tensor, Tensor]:
    """Places in two masks: up to `share` of `count` from the first, and the rest from the second."""

    def some(mask: Tensor, most: int) -> Tensor:
        places = mask.nonzero()[:, 0]
        return places[torch.randperm(len(places), device=mask.device)[:most]]

    chosen = some(positive, int(count * share))
    return chosen, some(negative, count - len(chosen))


def rpn_loss(anchors: Tensor, objectness: Tensor, deltas: Tensor, boxes: Tensor) -> Tensor:
    overlaps = box_iou(boxes, anchors)
    best, nearest = overlaps.max(0)
    # Each box also gets its best anchors, however poor.
    matched = (best >= 0.7) | ((overlaps == overlaps.amax(1, keepdim=True)) & (overlaps > 0)).any(0)
    positive, negative = sample(matched, (best < 0.3) & ~matched, ANCHORS, 0.5)
    both = torch.cat([positive, negative])
    found = functional.binary_cross_entropy_with_logits(objectness[both], matched[both].float(), reduction="sum")
    return (found + (deltas[positive] - encode(anchors[positive], boxes[nearest[positive]])).abs().sum()) / ANCHORS


def sample_regions(proposals: Tensor, boxes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Which proposals to train on, the foreground first; and for each of the foreground, which box it shows."""
    best, nearest = box_iou(boxes, proposals).max(0)
    positive, negative = sample(best >= 0.5, best < 0.5, count, 0.25)
    return torch.cat([positive, negative]), nearest[positive]


def box_loss(deltas: Tensor, regions: Tensor, targets: Tensor) -> Tensor:
    """`targets` are for the first of the regions."""
    wanted = encode(regions[: len(targets)], targets, REGION_WEIGHTS)
    return (deltas[: len(targets)] - wanted).abs().sum() / len(regions)


class Latents:
    """The variational sampler's distribution for some regions, and the losses of the chains that start from it."""

    def __init__(self, head: DiffusionHead, features: Tensor, times: Tensor) -> None:
        self.head, self.times = head, times
        self.ops = Operators(features.device)  # The reference, through which gradients pass.
        self.objects = head.linear(features)
        self.mean, self.log_variance = (layer(self.objects).float() for layer in head.vae_hidden_layer.values())

    def draw(self) -> Tensor:
        return self.mean + (self.log_variance / 2).exp() * torch.randn_like(self.mean)

    def noise(self) -> Tensor:
        return torch.randn(DRAWS, *self.mean.shape, device=self.mean.device)

    def kl(self) -> Tensor:
        return 0.5 * (self.mean.square() + self.log_variance.exp() - self.log_variance - 1).sum(1).mean()

    def image(self, crops: Tensor) -> Tensor:
        points = self.head.to_image(self.ops, self.draw(), self.objects, self.times, self.noise())
        return functional.l1_loss(functional.normalize(points, dim=1), crops.float())

    def text(self, labels: Tensor, counted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The discriminative term, over the `counted` classes, and the generative one.

        Regions beyond the labels are background: they have no class, and their text vector is zero.
        """
        head, count = self.head, len(self.mean)
        labels = functional.pad(labels, (0, count - len(labels)), value=len(head.vectors))
        points, conditions = head.to_text(self.ops, self.draw(), self.objects, self.times, self.noise())
        with torch.autocast(points.device.type, enabled=False):
            logits = class_logits(points, head.vectors)
        wanted = functional.one_hot(labels, len(head.vectors) + 1)[:, :-1].float()
        errors = functional.binary_cross_entropy_with_logits(logits, wanted, counted, reduction="sum")

        # The forward process takes the latent itself for its noise.
        latent, timesteps = self.draw(), torch.randint(STEPS, (count,), device=labels.device)
        noisy = add_noise(head.zs_weight.T[labels], latent, timesteps)
        predicted = head.ddpm_module(noisy, self.times[timesteps], conditions)
        return errors / count, functional.l1_loss(predicted.float(), latent)
