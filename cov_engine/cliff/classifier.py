"""The diffusion head as a classifier on a frozen ResNet-18 (the supplement's C.1)."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from cov_kernels import load_operators
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import resnet18

from ..checks import check_int
from ..devices import Device, pick_device, running_on
from ..files import PathLike, read_versioned
from ..images import ImageLike, load_image
from ..reading import read_ahead
from ..source import Source
from ..weights import fill, map_tensors
from .checkpoint import IMAGENET_SPREAD, WEIGHTS
from .classes import check_names
from .head import WIDTH, Denoiser
from .labelled import Labelled
from .resnet import BGR_MEAN
from .schedule import STEPS, add_noise

SETTINGS = "classifier.json"
BATCH = 32


class TextDiffusion(nn.Module):
    """From noise to a class's text vector, with a picture's features as the condition.

    Without the detector's discriminative loss, the denoiser predicts the clean vector and not the noise.
    The vectors are centred, since most of a CLIP vector is common to all classes.
    """

    vectors: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(classes, WIDTH))
        self.denoiser = Denoiser(predicts_noise=False)
        self.denoiser.cond_embedding[1] = nn.Identity()  # With no layer before it, a ReLU would drop most features.
        nn.init.zeros_(self.denoiser.short_cut.weight)

    def targets(self) -> Tensor:
        return functional.normalize(self.vectors - self.vectors.mean(0), dim=1)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """The generative loss."""
        clean, timesteps = self.targets()[labels], torch.randint(STEPS, labels.shape, device=labels.device)
        noisy, denoiser = add_noise(clean, torch.randn_like(clean), timesteps), self.denoiser
        conditions = denoiser.condition_terms(functional.dropout(features, 0.2))
        predicted = denoiser(noisy, denoiser.time_terms()[timesteps], conditions)
        return (predicted.float() - clean).square().sum(1).mean()

    def classify(self, features: Tensor, seed: int = 0, samples: int = 0) -> Tensor:
        """The class whose vector is nearest to where the ten steps end.

        With no samples they run once without noise, towards the likeliest class. Otherwise it is the mean of so many
        noisy runs, and every picture gets the same noise.
        """
        device, denoiser = features.device, self.denoiser
        generator = torch.Generator(device).manual_seed(check_int("seed", seed, 0, 2**63 - 1))
        runs = max(1, check_int("samples", samples, 0))
        draws = torch.randn(runs, STEPS, 1, WIDTH, generator=generator, device=device) * bool(samples)
        ops, labels = load_operators("auto", device), []
        with running_on(device):
            times = denoiser.time_terms()
            for part in features.split(32 * BATCH):
                conditions, total = denoiser.condition_terms(part), torch.zeros_like(part)
                for draw in draws:
                    noise = draw.repeat(1, len(part), 1)
                    total += denoiser.denoise(ops, noise[0], times, conditions, noise[1:])
                labels.append((total @ self.targets().T).argmax(1))
        return torch.cat(labels)


class Classifier(nn.Module):
    def __init__(self, classes: Sequence[str], side: int) -> None:
        super().__init__()
        self.classes, self.side = check_names("classes", classes), check_int("side", side, 32)
        self.backbone = resnet18()
        self.backbone.fc = nn.Identity()
        self.head = TextDiffusion(len(self.classes))
        self.eval()

    @classmethod
    def from_pretrained(cls, folder: PathLike, device: Device = None) -> "Classifier":
        """What `cov-engine train --task classify` wrote."""
        source = Source(folder)
        settings = read_versioned(source.require(SETTINGS))
        with torch.device("meta"):
            classifier = cls(settings.get("classes", ()), settings.get("side", 0))
        fill(classifier, map_tensors(source.require(WEIGHTS)), source)
        return classifier.to(pick_device(device))

    def forward(self, images: Sequence[ImageLike], seed: int = 0, samples: int = 0) -> np.ndarray:
        """For each picture, its place in `classes`."""
        if not isinstance(images, list | tuple) or not images:
            raise ValueError(f"images must be a list of at least one picture, not {images!r:.60}")
        return self.head.classify(self._features(map(self._square, images)), seed, samples).cpu().numpy()

    def features(self, data: Labelled, skipped: dict[str, str]) -> tuple[Tensor, Tensor]:
        """Features and labels, of the pictures that can be read."""
        places, failed = [], dict[str, str]()

        def squares() -> Iterator[np.ndarray]:
            for place, square in read_ahead(
                range(len(data.labels)), lambda i: self._square(data.images[i]), failed, 64
            ):
                places.append(place)
                yield square
            if not places:
                raise ValueError(f"no picture can be read: {next(iter(failed.values()))}")

        features = self._features(squares())
        skipped |= {f"picture {place}": cause for place, cause in failed.items()}
        return features, torch.from_numpy(data.labels[places]).to(features.device)

    def _square(self, image: ImageLike) -> np.ndarray:
        return np.asarray(ImageOps.fit(load_image(image), (self.side, self.side), Image.Resampling.BICUBIC))

    @torch.no_grad()
    def _features(self, squares: Iterator[np.ndarray]) -> Tensor:
        device, found = self.head.vectors.device, []
        mean, spread = (torch.tensor(each, device=device) for each in (BGR_MEAN[::-1], IMAGENET_SPREAD))
        while batch := list(islice(squares, BATCH)):
            pixels = (torch.from_numpy(np.stack(batch)).to(device) - mean) / (255 * spread)
            found.append(self.backbone(pixels.permute(0, 3, 1, 2)))
        return torch.cat(found).float()
