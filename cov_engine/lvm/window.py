"""Choosing how many tokens a pass checks, from what passes cost here and how often guesses hold."""

import math

MOST_ROWS = 64  # Of one sequence.
PASS_ROWS = {"cpu": 64, "cuda": 256}  # Of a whole batch. Beyond these a pass is bound by arithmetic on any device.
LONGEST_BURST = 0.25  # Seconds between looks at the tokens, which is also how long Ctrl-C may wait.
ADAPTIVE_BURST = 8  # Passes between choices.
SHORTEST_BURST = 0.012  # Seconds. Quicker passes go in longer bursts, or the looks between them would cost too much.
MEMORY = 8  # Bursts over which the acceptance is averaged. A good spell says little about the next one.
PROBE_EVERY = 8  # Bursts between tries of a neighbouring width.
MARGIN = 1.03  # A wider window must win by this much, so that timing noise does not choose it.


class WindowTuner:
    """Models the tokens that a pass settles as width ** exponent, and takes the most tokens a second.

    The width changes how fast tokens come, never which.
    """

    def __init__(self, batch: int, rows: int = MOST_ROWS) -> None:
        self._widths = [width for width in (1, 2, 4, 8, 16, 32, 64) if width == 1 or batch * width <= rows]
        self._seconds: dict[int, float] = {}
        self._exponent = 0.5
        self._evidence = 1.0  # The bursts that the exponent rests on.
        self._bursts = self._last_width = 0

    def begin(self) -> None:
        """A new sentence, whose passes cannot be compared with the last one's."""
        self._last_width = 0

    def plan(self, window: int | None) -> tuple[int, int]:
        """The width of the next passes, and the most of them to run before the next `observe`."""
        width, most = self._choose() if window is None else (window, math.inf)
        affordable = LONGEST_BURST / self._seconds[width] if width in self._seconds else 2
        return width, max(1, int(min(most, affordable)))

    def observe(self, width: int, passes: int, seconds: float, tokens: float) -> None:
        cost = max(seconds / passes, 1e-7)
        change = cost / self._seconds.setdefault(width, cost)
        share = min(1, passes / self._burst(width))
        if change > 1:
            change **= min(1, 4 * share)  # A sentence's last few passes are mostly the cost of starting them.
        if self._last_width in (0, width):
            # The cache has grown or the machine's pace has changed, which holds for every width.
            self._seconds = {each: seconds * change for each, seconds in self._seconds.items()}
        else:
            # Interference only ever slows a pass, so a far lower cost is believed at once and a far higher one is not.
            self._seconds[width] *= change if change < 0.5 else min(change, 2) ** 0.25
        self._last_width = width
        if width > 1:
            self._evidence = min(MEMORY, self._evidence + share)
            self._exponent += (math.log(max(1, tokens / passes), width) - self._exponent) * share / self._evidence

    def _burst(self, width: int) -> float:
        return max(ADAPTIVE_BURST, SHORTEST_BURST / self._seconds[width])

    def _choose(self) -> tuple[int, float]:
        timed = [width for width in self._widths if width in self._seconds]
        if not timed:
            return self._widths[min(2, len(self._widths) - 1)], ADAPTIVE_BURST
        best = max(timed, key=lambda width: width**self._exponent / self._seconds[width] / MARGIN ** math.log2(width))
        neighbours = [width for width in (best * 2, best // 2) if width in self._widths]
        untimed = [width for width in neighbours if width not in self._seconds]
        self._bursts += 1
        if untimed or (neighbours and self._bursts % PROBE_EVERY == 0):
            probed = untimed[0] if untimed else neighbours[self._bursts // PROBE_EVERY % len(neighbours)]
            return probed, self._burst(probed if probed in self._seconds else best) / 4
        return best, self._burst(best)
