"""Say what is installed, which backend `auto` picks, and why."""

import json
import platform
from argparse import ArgumentParser, Namespace
from importlib import metadata

from .. import __version__

PACKAGES = (
    "torch",
    "triton",
    "diffusers",
    "transformers",
    "accelerate",
    "peft",
    "safetensors",
    "pillow",
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def run(args: Namespace) -> int:
    import torch
    from cov_kernels import choose_backend, survey

    from ..devices import pick_device
    from ..parts import Parts
    from ..runtimes.folder import survey_runtimes

    device = pick_device(args.device)
    packages = {"cov-engine": __version__, "python": platform.python_version()} | {n: _version(n) for n in PACKAGES}
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    backends, chosen = survey(device) | survey_runtimes(device), choose_backend("auto", device)
    tasks = [folder.name for folder in Parts.find().tasks]
    if args.json:
        states = {name: vars(state) for name, state in backends.items()}
        report = {"packages": packages, "gpus": gpus, "device": str(device), "backends": states, "auto": chosen}
        print(json.dumps(report | {"tasks": tasks}, indent=2))
        return 0
    for name, version in packages.items():
        print(f"{name:17}{version or 'not installed'}")
    print(f"\n{'machine':17}{platform.system()} {platform.machine()}, GPUs: {', '.join(gpus) or 'none'}")
    print(f"{'bundled tasks':17}{', '.join(tasks)}\n\nBackends on {device}:")
    for name, state in backends.items():
        print(f"  {name:15}{'yes' if state.works else 'no':5}{state.reason}")
    print(f"auto picks {chosen}: the first that works.")
    if packages["onnxruntime"] and packages["onnxruntime-gpu"]:
        print("Both ONNX Runtime packages are installed, over each other: uninstall both, then install one.")
    return 0
