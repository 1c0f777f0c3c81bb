"""The engine's operators: a PyTorch reference, Triton kernels and C++ kernels under one set of signatures."""

from .backends import BACKENDS, Availability, choose_backend, load_operators, survey
from .layouts import PAGE, Cache, Norm, Posterior, Stream, Weight
from .operators import Operators

__all__ = [
    "BACKENDS",
    "PAGE",
    "Availability",
    "Cache",
    "Norm",
    "Operators",
    "Posterior",
    "Stream",
    "Weight",
    "choose_backend",
    "load_operators",
    "survey",
]
