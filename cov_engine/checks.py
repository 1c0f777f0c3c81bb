"""Argument checks whose errors name the argument and its value."""

import importlib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

MOST_PIXELS = 16384 * 16384


def check_int(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}")
    return int(value)


def check_float(name: str, value: Any, least: float, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= min(most, 1e30):
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a finite number {span}, not {value!r}")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not one of: {', '.join(choices) or '(none)'}")
    return value


def non_finite_error(what: str) -> FloatingPointError:
    return FloatingPointError(
        f"{what} holds NaN or infinity: the weights are damaged, or 16-bit floats overflowed (try precision='fp32')"
    )


def summarise(names: Collection[str]) -> str:
    """The first few of a list that may be long."""
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f"{module} does not import ({error}); run `pip install 'cov-engine[{extra}]'`") from None


def check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MOST_PIXELS:
        fault = f"over the limit of {MOST_PIXELS // 10**6} megapixels" if width and height else "empty"
        raise ValueError(f"it is {fault} ({width}x{height})")
