"""Which backends work on this machine, and which one `auto` takes."""

import importlib
import logging
import os
import shutil
from dataclasses import dataclass

import torch

from .operators import Operators

log = logging.getLogger(__name__)

BACKENDS = ("triton", "cpu", "torch")  # Fastest first.


@dataclass(frozen=True)
class Availability:
    works: bool
    reason: str


def _check_triton(device: torch.device) -> Availability:
    if device.type != "cuda" or torch.version.hip:
        return Availability(False, f"it needs an NVIDIA GPU, and the device is {device}")
    if torch.cuda.get_device_capability(device) < (8, 0):
        return Availability(False, f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0")
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return Availability(False, f"Triton does not import ({error})")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return Availability(False, "Triton needs a C compiler, and neither gcc nor clang is on PATH")
    return Availability(True, f"Triton {triton.__version__} on {torch.cuda.get_device_name(device)}")


def _check_cpu(device: torch.device) -> Availability:
    if device.type != "cpu":
        return Availability(False, f"it runs on the CPU, and the device is {device}")
    try:
        native = importlib.import_module("cov_kernels.cpu").CpuOperators()
    except ImportError as error:
        return Availability(
            False, f"the C++ extension is not built ({error}); run `pip install .` in the source folder"
        )
    return Availability(True, f"C++ kernels for {native.instruction_set} on {native.threads()} threads")


def survey(device: torch.device) -> dict[str, Availability]:
    return {
        "triton": _check_triton(device),
        "cpu": _check_cpu(device),
        "torch": Availability(True, "the PyTorch reference runs on any device"),
    }


def choose_backend(backend: str, device: torch.device) -> str:
    """The fastest that works for `auto`. One asked for by name works or raises."""
    if backend != "auto" and backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} is not one of auto, {', '.join(BACKENDS)}")
    found = survey(device)
    if backend == "auto":
        backend = next(name for name in BACKENDS if found[name].works)
        if backend == "torch":
            log.warning("using the slow torch backend: %s", found["cpu" if device.type == "cpu" else "triton"].reason)
    if not found[backend].works:
        raise ValueError(f"backend={backend!r} cannot run here: {found[backend].reason}")
    log.info("backend %s: %s", backend, found[backend].reason)
    return backend


def load_operators(backend: str, device: torch.device) -> Operators:
    backend = choose_backend(backend, device)
    if backend == "triton":
        from .gpu import TritonOperators

        return TritonOperators(device)
    if backend == "cpu":
        from .cpu import CpuOperators

        return CpuOperators()
    return Operators(device)
