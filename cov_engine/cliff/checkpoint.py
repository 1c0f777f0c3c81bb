"""Reading the released checkpoint and trained folders, writing the latter, and starting from ImageNet weights."""

import dataclasses
import os
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ..files import PathLike, read_versioned, replacing, write_versioned
from ..source import Source
from ..weights import fill, map_tensors, weight_files
from .model import Cliff
from .settings import Settings

WEIGHTS, SETTINGS, RELEASED = "model.safetensors", "detector.json", "cliff_model_coco_ovd.pth"
# Constants that some versions of detectron2 save, and counters.
IGNORED = re.compile(r"pixel_(mean|std)|.*\.cell_anchors\.\d+|.*\.num_batches_tracked")
IMAGENET_SPREAD = (0.229, 0.224, 0.225)


def read_settings(path: Path) -> Settings:
    content = read_versioned(path)
    try:
        return Settings(**{field.name: content[field.name] for field in dataclasses.fields(Settings)})
    except KeyError as error:
        raise ValueError(f"{path} lacks {error}") from None


def load_model(checkpoint: PathLike) -> Cliff:
    """From a file in the released layout, or from a folder or hub repository that holds one or that `train` wrote."""
    path, settings = _locate(checkpoint)
    with torch.device("meta"):
        model = Cliff(read_settings(settings) if settings else Settings())
    tensors = {name.removeprefix("module."): tensor for name, tensor in map_tensors(path).items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not IGNORED.fullmatch(name)}
    # Inference never reads these, so a checkpoint may come without them.
    spare = re.compile(r".*\.(freq_weight|ddpm_module\.out\..*)")
    blanks = {name: torch.zeros(each.shape) for name, each in model.state_dict().items() if spare.fullmatch(name)}
    fill(model, blanks | tensors, path)
    return model.eval()


def _locate(checkpoint: PathLike) -> tuple[Path, Path | None]:
    """The weights, and the settings that belong to them."""
    if isinstance(checkpoint, str | os.PathLike):
        path = Path(checkpoint).expanduser()
        if path.is_file():
            beside = path.with_name(SETTINGS)
            return path, beside if path.name == WEIGHTS and beside.exists() else None
        if path.suffix in (".pth", ".pt", ".safetensors") and not path.exists():
            raise FileNotFoundError(f"there is no file {checkpoint}")
    source = Source(checkpoint)
    return source.require(WEIGHTS, RELEASED), source.find(SETTINGS)


def save_weights(module: nn.Module, folder: Path) -> None:
    with replacing(folder / WEIGHTS) as partial:
        save_file({name: tensor.cpu().contiguous() for name, tensor in module.state_dict().items()}, partial)


def save_model(model: Cliff, folder: Path, **notes: object) -> None:
    # Settings first: weights found without them would be taken for the released model's.
    write_versioned(folder / SETTINGS, dataclasses.asdict(model.settings) | notes)
    save_weights(model, folder)


def read_resnet(location: PathLike) -> dict[str, Tensor]:
    """A timm or torchvision ResNet's weights, less its classifier."""
    path = Path(location).expanduser()
    files = [path] if path.is_file() else weight_files(Source(location), WEIGHTS, "pytorch_model.bin")
    return {name: each for file in files for name, each in map_tensors(file).items() if not name.startswith("fc.")}


def load_imagenet(model: Cliff, location: PathLike) -> None:
    """Fill the backbone and res5 from such a ResNet-50. The backbone, with `late_stride`, then computes the same."""
    renames = (
        (r"^(conv1|bn1)", r"stem.\1"),
        (r"bn(\d)", r"conv\1.norm"),
        (r"downsample\.0", "shortcut"),
        (r"downsample\.1", "shortcut.norm"),
        *((f"^layer{number}", f"res{number + 1}") for number in range(1, 5)),
    )
    tensors = {}
    for name, tensor in read_resnet(location).items():
        for old, new in renames:
            name = re.sub(old, new, name)
        if not IGNORED.fullmatch(name):
            tensors[name] = tensor
    resnet = nn.ModuleDict({**dict(model.backbone.named_children()), "res5": model.roi_heads.res5})
    fill(resnet, tensors, f"{location}, as a ResNet-50,")
    # The detector reads BGR bytes less the same mean.
    stem = model.backbone.stem["conv1"].get_parameter("weight")
    stem.data = (stem.data / (255 * torch.tensor(IMAGENET_SPREAD))[:, None, None]).flip(1)
