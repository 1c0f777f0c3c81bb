"""The paper's seven tasks: where their data lies, how their targets are drawn, and how answers are scored."""

import importlib
from typing import TYPE_CHECKING

from ..checks import check_choice

if TYPE_CHECKING:
    from .task import Task

TASKS = ("segmentation", "pose", "colorization", "normal", "edge", "depth", "low_light")


def get_task(name: str) -> "Task":
    return importlib.import_module(f".{check_choice('task', name, TASKS)}", __name__).TASK
