"""Scores that several tasks share."""

import os
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from .task import Pair

FOREGROUND = 64  # A pixel is drawn if a channel is brighter than this.
BEST_PSNR = 100.0  # In place of infinity, which would swallow a mean and is not JSON.


def photo_scores(answer: Image.Image, pair: Pair) -> dict[str, float]:
    truth, drawn = np.asarray(pair.target), np.asarray(answer)
    psnr = BEST_PSNR if np.array_equal(truth, drawn) else peak_signal_noise_ratio(truth, drawn)
    return {"psnr": float(psnr), "ssim": float(structural_similarity(truth, drawn, channel_axis=2))}


def foreground_scores(answer: Image.Image, pair: Pair) -> dict[str, float]:
    from torchmetrics.functional.classification import binary_accuracy, binary_jaccard_index, binary_recall

    drawn, truth = (torch.from_numpy(np.asarray(image).max(2) > FOREGROUND) for image in (answer, pair.target))
    scores = {
        "iou": binary_jaccard_index(drawn, truth, zero_division=1),
        "pixel_accuracy": binary_accuracy(drawn, truth),
    }
    if truth.any():
        scores["foreground_recall"] = binary_recall(drawn, truth)
    return {name: float(value) for name, value in scores.items()}


def load_lpips(download: bool) -> Callable[[Image.Image, Image.Image], float] | None:
    """LPIPS on AlexNet, if torchvision has that network's weights already or may download them."""
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
    from torchvision.models import AlexNet_Weights
    from torchvision.transforms.functional import to_tensor

    if not download and not Path(torch.hub.get_dir(), "checkpoints", Path(AlexNet_Weights.DEFAULT.url).name).exists():
        return None
    # torchmetrics ships its own linear weights in the format from before torch 1.6, which new torch opens only so.
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        metric = LearnedPerceptualImagePatchSimilarity("alex", normalize=True)
    return lambda a, b: float(metric(to_tensor(a)[None], to_tensor(b)[None]))
