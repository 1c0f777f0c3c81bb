"""A benchmark's results as a table, as JSON and as a plot."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

from ..files import replacing
from .ceilings import Ceilings
from .measurement import Measurement

OURS = "cov_engine"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.0f}" if seconds >= 1 else f"{1000 * seconds:#.3g}".rstrip(".")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, without the columns that are empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in (column[0], "", *column[1:])] for column in columns]
    lines = [f"| {' | '.join(cells)} |" for cells in zip(*padded, strict=True)]
    return "\n".join(line.replace(" ", "-") if index == 1 else line for index, line in enumerate(lines))


def describe(ceilings: Ceilings) -> str:
    rates = f"{ceilings.bytes_per_second / 1e9:.0f} GB/s and {ceilings.flops_per_second / 1e12:.3g} TFLOP/s"
    return f"{ceilings.device}: {rates}, measured in this run"


def _case(each: Measurement) -> tuple[str, str, int]:
    return each.subject, each.work, each.batch


@dataclass(frozen=True)
class Report:
    ceilings: Ceilings
    measurements: list[Measurement]
    failures: dict[str, str]

    def _cases(self) -> list[list[Measurement]]:
        """The measurements that compare with each other, ours first."""
        cases: dict[tuple, list[Measurement]] = {}
        for each in sorted(self.measurements, key=lambda each: each.engine != OURS):
            cases.setdefault(_case(each), []).append(each)
        return list(cases.values())

    def _row(self, each: Measurement, first: Measurement) -> list[str]:
        def share(rate: float | None, ceiling: float) -> str:
            return f"{rate / ceiling:.0%}" if rate else ""

        return [
            *(each.subject, each.work, str(each.batch), each.engine, each.precision),
            milliseconds(median(each.seconds)),
            f"{milliseconds(min(each.seconds))} to {milliseconds(max(each.seconds))}" if each.seconds[1:] else "",
            "" if each is first else f"{median(each.seconds) / median(first.seconds):.2f}x",
            ", ".join(f"{name} {milliseconds(seconds)}" for name, seconds in each.stages.items()),
            share(each.bytes_per_second, self.ceilings.bytes_per_second),
            share(each.flops_per_second, self.ceilings.flops_per_second),
            f"{each.peak_bytes / 1e9:.1f}" if each.peak_bytes else "",
            f"{milliseconds(each.paper[0])} on {each.paper[1]}" if each.paper else "",
        ]

    def text(self) -> str:
        header = (
            "model", "work", "batch", "engine", "precision", "ms each", "spread", "time against ours", "stages",
            "bandwidth", "matmul", "peak GB", "the paper",
        )  # fmt: skip
        rows = [self._row(each, case[0]) for case in self._cases() for each in case]
        failures = [f"{name} failed: {cause}" for name, cause in self.failures.items()]
        return "\n\n".join([describe(self.ceilings), table(header, rows), *failures])

    def content(self) -> dict[str, Any]:
        return {"packages": {name: metadata.version(name) for name in ("torch", "transformers", "diffusers")}} | asdict(
            self
        )

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        bars: list[tuple[str, float, bool | None]] = []
        for case in self._cases():
            label = "{}, {}, batch {}".format(*_case(case[0]))
            bars += [
                (f"{label}: {each.engine} {each.precision}", median(each.seconds), each.engine == OURS) for each in case
            ]
            if paper := case[0].paper:
                bars.append((f"{label}: the paper, on {paper[1]}", paper[0], None))
        figure = Figure(figsize=(10, 1 + 0.22 * len(bars)), layout="constrained")
        axes, colours = figure.subplots(), {True: "tab:blue", False: "tab:orange", None: "silver"}
        drawn = axes.barh(
            range(len(bars)), [1000 * bar[1] for bar in bars], color=[colours[bar[2]] for bar in bars], log=True
        )
        axes.bar_label(drawn, [milliseconds(bar[1]) for bar in bars], padding=2, fontsize=8)
        axes.set_yticks(range(len(bars)), [bar[0] for bar in bars], fontsize=8, parse_math=False)
        axes.set(xlabel="ms for one sentence or call", title=self.ceilings.device, ylim=(len(bars), -1))
        with replacing(path) as partial:
            figure.savefig(partial, format="png")
