"""Draw the frames between two images by diffusion, as a strip and a GIF."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .options import add_chain, add_hardware, check_folder, protect_inputs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument(
        "--out", type=Path, required=True, help="a .gif for an animation, another image for a strip, a folder for both"
    )
    parser.add_argument("--diffusion", help="a diffusers folder or hub name (default: the bundled model)")
    add_chain(parser)
    parser.add_argument("--inversion-timestep", default="source", choices=("source", "destination"))
    parser.add_argument("--size", type=int, help="the frames' side in pixels (default: the model's)")
    add_hardware(parser)


def run(args: Namespace) -> int:
    from ..images import check_image_path, load_image

    is_file = args.out.suffix and not args.out.is_dir()
    outputs = [args.out] if is_file else [args.out / "chain.png", args.out / "chain.gif"]
    check_image_path(outputs[0])
    check_folder(outputs[0].parent)
    protect_inputs([args.source, args.target], outputs)
    ends = load_image(args.source), load_image(args.target)

    from ..diffusion.interpolator import Interpolator
    from ..parts import Parts

    model = Interpolator.from_pretrained(
        args.diffusion or Parts.find().diffusion, args.device, args.backend, args.precision
    )
    chain = model(*ends, args.intermediates, args.steps, args.method, args.inversion_timestep, args.size, progress=True)
    for path in outputs:
        chain.save(path)
        print(f"Wrote {path}")
    return 0
