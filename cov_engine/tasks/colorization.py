"""A grey photo to its colours. Any folder of colour photos is a data set. PSNR and SSIM."""

from PIL import Image

from .datasets import Item
from .metrics import photo_scores
from .task import Pair, Task, given_target


def draw(item: Item, photo: Image.Image) -> Pair:
    colour = given_target(item, photo).target if item.target else photo
    return Pair(photo.convert("L").convert("RGB"), colour)  # Pillow's grey is LVM's: 0.299 R + 0.587 G + 0.114 B.


TASK = Task(draw, photo_scores)
