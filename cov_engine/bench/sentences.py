"""The sentences of the paper's Table S3."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sentence:
    """The lengths are our reading of the paper: one example chain, the query, and the frames to draw."""

    prompt: int
    new: int
    paper_ms: int  # For LVM-7B on an H20.


SENTENCES = {
    "plain": Sentence(768, 256, 504),
    "cof": Sentence(1280, 256, 824),
    "cov1": Sentence(1024, 512, 842),
    "cov2": Sentence(1280, 768, 1130),
}
