import os
from pathlib import Path

import pytest
import torch
from cov_kernels import Operators

try:
    from cov_kernels._cpu import instruction_sets
except ImportError:  # A bare checkout can still test the Triton kernels.
    instruction_sets = list

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when the kernels are defined.


def operators(name):
    if name == "torch":
        return Operators(torch.device("cpu"))
    if name == "triton":
        pytest.importorskip("triton")
        from cov_kernels.gpu import TritonOperators

        return TritonOperators(torch.device("cuda:0" if GPU else "cpu"))
    return pytest.importorskip("cov_kernels.cpu", exc_type=ImportError).CpuOperators(name)


@pytest.fixture(params=["torch", *instruction_sets(), "triton"])
def ops(request):
    """Every backend, and every instruction set that this processor has."""
    return operators(request.param)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request, ops):
    if ops.name == "triton" and not GPU and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter computes bfloat16 wrongly")
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data, with the real data sets, is absent")
    return folder


@pytest.fixture(scope="session")
def pipe():
    from cov_engine import Pipeline

    return Pipeline.from_pretrained(device="cpu")
