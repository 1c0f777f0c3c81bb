"""What fits in a visual sentence."""

from .lvm.config import FRAME


def check_fit(examples: int, intermediates: int, max_positions: int) -> None:
    """A sentence is (examples + 1) chains of (intermediates + 2) frames."""
    frames = max_positions // FRAME
    if (examples + 1) * (intermediates + 2) <= frames:
        return
    fits = [
        f"{count} example{'s' * (count != 1)} with up to {frames // (count + 1) - 2} intermediates"
        for count in range(min(frames // 2, 8))
    ]
    raise ValueError(
        f"{examples} example{'s' * (examples != 1)} with {intermediates} intermediates would take "
        f"{(examples + 1) * (intermediates + 2) * FRAME} positions, and the model's context has {max_positions}. "
        f"These fit: {'; '.join(fits) or 'none'}"
    )
