"""An exported part, and the runtime that it is to run on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cov_kernels import BACKENDS, Availability, Operators, load_operators

from ..checks import check_choice
from ..files import read_versioned
from ..source import Source
from .ort import OrtSession, import_onnxruntime
from .session import Profile, Session
from .trt import TrtSession, import_tensorrt

EXPORT_FILE = "export.json"
RUNTIMES = ("onnx", "onnx-tensorrt", "tensorrt")


def find_export(source: Source, part: str) -> Path | None:
    """The folder of an exported part: `source` itself, or that part of a whole export."""
    places = (source.folder / part, source.folder) if source.folder else ()
    return next((folder for folder in places if (folder / EXPORT_FILE).is_file()), None)


def import_runtime(runtime: str, device: torch.device) -> Any:
    return import_tensorrt(device) if runtime == "tensorrt" else import_onnxruntime(device, runtime != "onnx")


def survey_runtimes(device: torch.device) -> dict[str, Availability]:
    found = {}
    for runtime in RUNTIMES:
        try:
            module = import_runtime(runtime, device)
            found[runtime] = Availability(True, f"{module.__name__} {module.__version__}, for exported folders")
        except ValueError as error:
            found[runtime] = Availability(False, str(error))
    return found


@dataclass(frozen=True)
class Export:
    folder: Path
    content: dict[str, Any]
    runtime: str
    device: torch.device

    def __getitem__(self, field: str) -> Any:
        if field not in self.content:
            raise ValueError(f"{self.folder / EXPORT_FILE} has no {field!r}")
        return self.content[field]

    def session(self, graph: str, profiles: Sequence[Profile]) -> Session:
        path = Source(self.folder).require(f"{graph}.onnx")
        if self.runtime == "tensorrt":
            with torch.accelerator.device_index(self.device.index):
                return TrtSession(path, self.device, profiles)
        return OrtSession(path, self.device, profiles, self.runtime != "onnx")


def open_part(
    source: Source, part: str, backend: str, device: torch.device, precision: str | None = None
) -> tuple[Operators, Export | None]:
    """The operators for a part of the pipeline, and its export if it is one."""
    check_choice("backend", backend, ("auto", *BACKENDS, *RUNTIMES))
    folder = find_export(source, part)
    if folder is None:
        if backend in RUNTIMES:
            raise ValueError(f"backend={backend!r} runs what `cov-engine export` writes, and {source} is not that")
        return load_operators(backend, device), None

    if backend in BACKENDS:
        raise ValueError(f"{source} is an export, which runs on {', '.join(RUNTIMES)} and not on backend={backend!r}")
    export = Export(folder, read_versioned(folder / EXPORT_FILE), "onnx" if backend == "auto" else backend, device)
    if export["part"] != part:
        raise ValueError(f"{source} is an exported {export['part']}, not a {part}")
    if precision not in (None, export["precision"]):
        raise ValueError(f"{source} was exported in {export['precision']}; export it again for precision={precision!r}")
    if export.runtime != "onnx" and export["precision"] in ("int8", "int4"):
        raise ValueError(f"{source} is {export['precision']}, which only backend='onnx' runs; export it in fp16")
    import_runtime(export.runtime, device)
    return load_operators("auto", device), export
