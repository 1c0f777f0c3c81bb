"""Visual sentences for training: example chains, then a query's chain, with the loss on the frames to be drawn."""

import numpy as np
from torch import Tensor

IGNORED = -100


def draw_sentences(rng: np.random.Generator, chains: Tensor, queries: np.ndarray, examples: int) -> Tensor:
    """[len(queries), examples + 1, frames, 256]. No query is its own example."""
    others = (queries[:, None] + rng.integers(1, max(2, len(chains)), (len(queries), examples))) % len(chains)
    return chains[np.c_[others, queries]].long()


def labels_of(sentences: Tensor, every_chain: bool = False) -> Tensor:
    """The code that follows each position, where it is in the last chain (or in any) and not in a source."""
    labels = sentences.clone()
    labels[:, :, 0] = IGNORED
    if not every_chain:
        labels[:, :-1] = IGNORED
    return labels.flatten(1).roll(-1, 1)
