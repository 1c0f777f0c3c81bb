"""Run the bundled model's tasks, offline, and save pictures of the chains."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .options import add_hardware, check_folder, protect_inputs

DRAWN_ON_SCENES = ("segmentation", "pose", "normal", "depth")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("photo", type=Path, nargs="?", help="a dark photo (default: a public-domain one, darkened)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder to write to (default: out)")
    add_hardware(parser)


def run(args: Namespace) -> int:
    chain_path, answer_path, sheet_path = outputs = [args.out / f"{name}.png" for name in ("chain", "answer", "tasks")]
    check_folder(args.out)
    protect_inputs(filter(None, [args.photo]), outputs)

    from PIL import Image, ImageDraw
    from skimage.data import chelsea

    from ..images import contact_sheet, load_image, save_image
    from ..parts import BUNDLED
    from ..pipeline import Pipeline

    dark = load_image(args.photo or (chelsea() / 255) ** 1.4 * 0.2)
    pipe = Pipeline.from_pretrained(device=args.device, backend=args.backend, precision=args.precision)
    result = pipe(dark, "low_light")
    result.chain.save(chain_path)
    save_image(result.image, answer_path)
    seconds = sum(result.timings.values())
    print(f"Brightened {args.photo or 'a darkened cat'} in {seconds:.2f} s on the {pipe.backend} backend")
    print(f"  {chain_path}: the chain from the query to the answer")
    print(f"  {answer_path}: the answer at the photo's size")

    photo = result.image if args.photo else load_image(chelsea())
    queries = {"low_light": dark, "colorization": photo.convert("L"), "edge": photo}
    queries |= dict.fromkeys(DRAWN_ON_SCENES, load_image(BUNDLED / "scene.png"))
    chains = [(result if task == "low_light" else pipe(query, task)).chain.frames for task, query in queries.items()]
    blanks = [Image.new("RGB", (1, 1), "white")] * max(map(len, chains))
    sheet = contact_sheet([[*frames[:-1], *blanks[len(frames) :], frames[-1]] for frames in chains])  # Answers line up.
    for row, task in enumerate(queries):
        ImageDraw.Draw(sheet).text(
            (3, row * result.query.height + 2), task, "white", stroke_width=1, stroke_fill="black"
        )
    save_image(sheet, sheet_path)
    print(f"  {sheet_path}: all {len(queries)} tasks, the last four on a generated scene")
    return 0
