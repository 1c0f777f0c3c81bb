"""What the machine itself can do."""

import platform
from dataclasses import dataclass

import torch

from .measurement import timed


@dataclass(frozen=True)
class Ceilings:
    device: str
    bytes_per_second: float  # A GPU's copy, counting bytes read and written; a CPU's read.
    flops_per_second: float  # A large matrix product: bf16 on a GPU, fp32 on a CPU.

    @classmethod
    def measure(cls, device: torch.device) -> "Ceilings":
        on_gpu = device.type == "cuda"
        generator = torch.Generator(device).manual_seed(0)
        values = torch.rand(2**28, device=device, generator=generator)
        side, dtype, calls = (8192, torch.bfloat16, 8) if on_gpu else (2048, torch.float32, 1)
        matrix = torch.randn(side, side, dtype=dtype, device=device, generator=generator)
        products = [lambda: matrix @ matrix]
        if not on_gpu:  # The same product through PyTorch's other library, which on AMD is twice as fast.
            products.append(
                lambda: torch.conv2d(matrix.view(1, -1, 1, side).permute(0, 3, 1, 2), matrix[..., None, None])
            )
        moving = min(timed(values.clone if on_gpu else values.sum, device, 5, calls))
        multiplying = min(min(timed(product, device, 5, calls)) for product in products)
        name = (
            torch.cuda.get_device_name(device)
            if on_gpu
            else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        )
        return cls(name, values.nbytes * (1 + on_gpu) / moving, 2 * side**3 / multiplying)

    def least_seconds(self, moved: float, flops: float) -> float:
        """The roofline."""
        return max(moved / self.bytes_per_second, flops / self.flops_per_second)
