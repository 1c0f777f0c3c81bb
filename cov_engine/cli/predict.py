"""Answer a task for image files, or for every image in folders."""

import io
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ..cluster import PIECE, Work, spread
from ..files import replacing
from .options import add_pipeline, call_options, check_folder, cluster_of, open_pipeline, protect_inputs, report_skipped


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, nargs="+", help="image files or folders")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the answers, which are PNG files")
    parser.add_argument("--task", help="a task of the model (not needed with --lora or --example)")
    parser.add_argument("--chains", action="store_true", help="also save each chain, as NAME.chain.png")
    add_pipeline(parser)


def find_inputs(inputs: list[Path], out: Path) -> dict[Path, Path]:
    """Each input file, with its path below the folder that was named."""
    from ..images import list_images

    files = {}
    for given in inputs:
        if not given.exists():
            raise FileNotFoundError(f"there is no file or folder {given}")
        if not given.is_dir():
            files[given] = Path(given.name)
            continue
        if out.resolve() == given.resolve():
            raise ValueError(f"--out is the input folder {given}; choose another")
        inside = out.resolve() if given.resolve() in out.resolve().parents else None  # Earlier answers are not inputs.
        files |= {path: path.relative_to(given) for path in list_images(given) if inside not in path.resolve().parents}
    if not files:
        raise ValueError(f"found no images in {', '.join(map(str, inputs))}")
    return files


def _open_work(args: Namespace) -> Work[Path, tuple[Path, list[bytes]]]:
    from PIL import Image

    from ..images import load_image
    from ..reading import read_ahead

    pipe = open_pipeline(args)

    def png(image: Image.Image) -> bytes:
        image.save(file := io.BytesIO(), "PNG", compress_level=1)  # Higher levels take longer than the model does.
        return file.getvalue()

    def work(files: Sequence[Path], skipped: dict[str, str]) -> Iterator[tuple[Path, list[bytes]]]:
        waiting: deque[Path] = deque()

        def queries() -> Iterator[Image.Image]:
            for file, image in read_ahead(files, load_image, skipped, ahead=2):
                waiting.append(file)
                yield image

        for result in pipe.stream(queries(), args.task, **call_options(args)):
            yield waiting.popleft(), [png(result.image), *([png(result.chain.strip())] if args.chains else [])]

    return work


def run(args: Namespace) -> int:
    from tqdm.auto import tqdm

    from ..images import output_names

    check_folder(args.out)
    files, cluster = find_inputs(args.inputs, args.out), cluster_of(args)
    strips = [name.with_suffix(f".chain{name.suffix or '.png'}") for name in files.values()] if args.chains else []
    paths = [args.out / name for name in output_names([*files.values(), *strips])]
    protect_inputs([*files, *(path for pair in args.example or () for path in pair)], paths)
    outputs = {file: paths[index :: len(files)] for index, file in enumerate(files)}
    skipped: dict[str, str] = {}
    answers = spread(partial(_open_work, args), list(files), skipped, args.batch_size or PIECE, cluster)
    for file, pictures in tqdm(answers, "predict", len(files), unit="image", disable=None):
        for path, picture in zip(outputs[file], pictures, strict=True):
            with replacing(path) as temporary:
                temporary.write_bytes(picture)
    report_skipped(skipped)
    print(f"Wrote {len(files) - len(skipped)} of {len(files)} answers to {args.out}")
    return 2 if len(skipped) == len(files) else int(bool(skipped))
