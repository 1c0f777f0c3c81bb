"""A dark photo to its normally lit twin. PSNR and SSIM."""

from .metrics import photo_scores
from .task import Task, given_target

TASK = Task(given_target, photo_scores)
