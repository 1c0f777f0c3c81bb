import torch
from torch import Tensor

from ..layouts import row_positions


def accept(drawn: Tensor, tokens: Tensor, positions: Tensor, ends: Tensor, frame: int) -> None:
    """Move each sequence past the tokens that a pass settled.

    `tokens` [batch, capacity] is final up to `positions` and holds guesses after it. `drawn` has the token that
    follows each row of the window. They are final up to and including the first that differs from its guess; the
    rest become the next guesses. Places that newly enter the window are guessed from `frame` positions earlier.
    Nothing is written from `ends` on.
    """
    places = row_positions(positions, len(drawn)) + 1
    drawn = drawn.view(places.shape)
    width, last = places.shape[1], tokens.shape[1] - 1
    sequences = torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(places)

    agreed = (drawn == tokens.gather(1, places.clamp(max=last)))[:, :-1].cumprod(1).sum(1)
    kept = torch.minimum(agreed + 1, ends - 1 - positions)

    entering = places + width
    guesses = tokens.gather(1, torch.minimum((entering - frame).clamp(min=0), positions[:, None]))
    for where, values, end in ((places, drawn, ends), (entering, guesses, ends.minimum(positions + 1 + width + kept))):
        inside = where < end[:, None]
        tokens[sequences[inside], where[inside]] = values[inside]
    positions += kept
