"""Which kernels take the time, and how far each is from what the machine can do.

A trace cannot say: chained kernels overlap in it, and it does not see inside a C++ program. So the calls of one pass
are recorded, and those of a kind are replayed and timed together.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from cov_kernels import Cache, Operators, Stream, Weight
from cov_kernels.graph import Graph
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from .ceilings import Ceilings
from .measurement import timed


@dataclass(frozen=True)
class Call:
    run: Callable[[Operators], object]
    moved: float  # The fewest bytes.
    flops: float
    own: bool  # One of the engine's operators, and not one of PyTorch's.


@dataclass(frozen=True)
class Kernel:
    name: str
    calls: int
    seconds: float  # Of all its calls in one pass.
    least_seconds: float
    bound: str


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        yield from (tensor for each in value for tensor in _tensors(each))
    elif dataclasses.is_dataclass(value) and not isinstance(value, Cache | Stream):
        yield from _tensors(list(vars(value).values()))


def _cost(name: str, arguments: tuple) -> tuple[str, float, float]:
    """An operator's sizes in words, its bytes and its arithmetic."""
    first = arguments[0].residual if isinstance(arguments[0], Stream) else arguments[0]
    if name == "attention":
        _, positions, cache, out = arguments
        page, shared = cache.keys[0], 0 if cache.shared is None else int(cache.shared)
        seen = float(positions.sum()) + len(out)
        pages = seen / page.shape[1] - shared * (len(positions) - 1)
        return "", 2 * page.nbytes * pages + 2 * out.nbytes, 4 * out.numel() * seen / len(positions)
    if name.startswith("project"):
        weight: Weight = arguments[1]
        outputs = weight.outputs * (1 + weight.gated)
        return f"{first.shape[1]} to {outputs}", weight.nbytes, 2 * first.numel() * outputs
    if name == "start_stream":
        return "", 2 * arguments[-1].residual.nbytes, 0
    return "x".join(map(str, next(_tensors(arguments)).shape)), sum(tensor.nbytes for tensor in _tensors(arguments)), 0


class Recorder(TorchDispatchMode):
    """Stands in for `Operators`, runs each call and notes it. Inside `with`, it notes PyTorch's calls too."""

    def __init__(self, ops: Operators) -> None:
        super().__init__()
        self.ops, self.fuses_networks, self._inside = ops, ops.fuses_networks, False
        self.calls: dict[str, list[Call]] = {}

    def operator(self, name: str, *arguments: Any) -> None:
        self._inside = True
        sizes, moved, flops = _cost(name, arguments)
        call = Call(lambda ops: getattr(ops, name)(*arguments), moved, flops, True)
        self.calls.setdefault(f"{name} {sizes}".strip(), []).append(call)
        call.run(self.ops)
        self._inside = False

    def as_operators(self) -> Any:
        return _Forwarding(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        out, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        inputs, outputs = list(_tensors(args)), list(_tensors(out))
        launches = inputs and outputs and not func.is_view and not any(word in name for word in ("empty", "view"))
        if launches and not self._inside:
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **kwargs or {}, out_val=out) if count else 0
            sizes = " ".join("x".join(map(str, each.shape)) for each in inputs[:3] if each.ndim > 1)
            call = Call(
                lambda _: func(*args, **kwargs or {}), sum(each.nbytes for each in inputs + outputs), flops, False
            )
            self.calls.setdefault(f"{name.strip('_')} {sizes}".strip(), []).append(call)
        return out

    def kernels(self, ceilings: Ceilings) -> list[Kernel]:
        """The slowest first."""
        found = []
        for name, calls in self.calls.items():
            moved, flops = sum(call.moved for call in calls), sum(call.flops for call in calls)
            least = ceilings.least_seconds(moved, flops)
            bound = "memory" if least == ceilings.least_seconds(moved, 0) else "arithmetic"
            found.append(Kernel(name, len(calls), self.seconds(name), least, bound))
        return sorted(found, key=lambda kernel: -kernel.seconds)

    def seconds(self, name: str) -> float:
        ops, calls = self.ops, self.calls[name]
        on_gpu = ops.device.type == "cuda"
        rounds = -(-20 // len(calls)) if on_gpu else 1  # So that the graph's own launch does not count.

        def steps(ops: Operators) -> None:
            for call in calls * rounds:
                call.run(ops)

        replay: Callable[[int], object] = lambda _: steps(ops)  # noqa: E731
        if calls[0].own or on_gpu:
            replay = ops.capture(steps) if calls[0].own else Graph(partial(steps, ops))
        replay(2)
        return min(timed(partial(replay, 1), ops.device, 3, 3)) / rounds


class _Forwarding:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.fuses_networks = recorder, recorder.fuses_networks
        self.convolves, self.pack = recorder.ops.convolves, recorder.ops.pack

    def __getattr__(self, name: str) -> Callable[..., None]:
        return partial(self._recorder.operator, name)
