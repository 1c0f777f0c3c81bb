"""Find objects by name in image files or folders. Draws the boxes and writes COCO JSON."""

from argparse import ArgumentParser, Namespace, _ActionsContainer
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cliff.settings import CLIP
from .options import add_hardware, check_folder, protect_inputs, report_skipped
from .predict import find_inputs

if TYPE_CHECKING:
    from ..cliff.detector import Detector

RESULTS = "detections.json"
DETECTOR_OPTIONS = ("vectors", "names", "clip", "short_side", "proposals")


def add_vectors(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--vectors", type=Path, help="your own CLIP text vectors: a .npy file with a row for each class"
    )
    parser.add_argument("--names", type=Path, help="a text file of its rows' names (not needed for COCO's 80)")
    parser.add_argument("--clip", help=f"CLIP's folder or hub name, for names that have no vector (default: {CLIP})")


def add_detector(parser: _ActionsContainer) -> None:
    add_vectors(parser)
    parser.add_argument("--short-side", type=int, help="photos are resized to this (default: the model's, 800)")
    parser.add_argument("--proposals", type=int, help="regions classified in a photo (default: the model's, 1000)")


def open_detector(args: Namespace) -> "Detector":
    from ..cliff.detector import Detector

    options = {name: value for name in DETECTOR_OPTIONS if (value := getattr(args, name)) is not None}
    return Detector.from_pretrained(args.model, args.device, args.backend, args.precision, **options)


def refuse(args: Namespace, options: Iterable[str]) -> None:
    if given := [name for name in options if getattr(args, name) is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} does not apply to --task {args.task}")


def split_names(given: list[str] | None) -> list[str] | None:
    return given and [name.strip() for each in given for name in each.split(",") if name.strip()]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, nargs="+", help="image files or folders")
    parser.add_argument("--out", type=Path, required=True, help=f"the folder for the drawings and {RESULTS}")
    parser.add_argument(
        "--model", "--checkpoint", required=True, help="CLIFF's released checkpoint, or a folder that `train` wrote"
    )
    parser.add_argument(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="apart or with commas (default: those of --vectors, or the model's)",
    )
    add_detector(parser)
    add_hardware(parser, precision=False)
    parser.add_argument("--precision", help="fp32, fp16 or bf16 (default: fp32; fp16 is the fastest on a GPU)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threshold", type=float, default=0.0, help="the least score that is kept (default: 0)")
    parser.add_argument("--draw-above", type=float, default=0.5, help="the least score that is drawn (default: 0.5)")
    parser.add_argument("--max-detections", type=int, default=100, help="in a photo (default: 100)")


def run(args: Namespace) -> int:
    from tqdm.auto import tqdm

    from ..checks import check_float
    from ..cliff.classes import COCO_IDS, spelling
    from ..files import write_versioned
    from ..images import load_image, output_names, save_image
    from ..reading import read_ahead

    check_folder(args.out)
    check_float("--draw-above", args.draw_above, 0, 1)
    files = find_inputs(args.inputs, args.out)
    drawings = dict(zip(files, output_names(list(files.values())), strict=True))
    read = [*files, *filter(None, (args.vectors, args.names))]
    protect_inputs(read, [args.out / name for name in (*drawings.values(), RESULTS)])
    detector = open_detector(args)
    classes = detector.classes if args.classes is None else split_names(args.classes) or []
    spare = count(max(COCO_IDS.values()) + 1)
    ids = [COCO_IDS.get(spelling(name)) or next(spare) for name in classes]

    skipped: dict[str, str] = {}
    images: list[dict[str, Any]] = []
    boxes = []
    photos = read_ahead(files, load_image, skipped, ahead=2)
    for file, photo in tqdm(photos, "detect", len(files), unit="image", disable=None):
        found = detector(photo, classes, args.seed, args.threshold, args.max_detections)
        save_image(found.draw(photo, args.draw_above), args.out / drawings[file], compress_level=1)
        paths = {"file_name": files[file].as_posix(), "source": str(file), "drawing": drawings[file].as_posix()}
        images.append({"id": len(images) + 1, **paths, "width": photo.width, "height": photo.height})
        boxes += found.to_coco(len(images), ids)
    report_skipped(skipped)
    if not images:
        return 2
    annotations = [
        {"id": number, **box, "area": round(box["bbox"][2] * box["bbox"][3], 2), "iscrowd": 0}
        for number, box in enumerate(boxes, 1)
    ]
    categories = [{"id": number, "name": name} for number, name in zip(ids, classes, strict=True)]
    content = {"info": {"seed": args.seed}, "images": images, "categories": categories, "annotations": annotations}
    write_versioned(args.out / RESULTS, content)
    print(f"Wrote {len(boxes)} boxes in {len(images)} of {len(files)} photos to {args.out}")
    return int(bool(skipped))
