"""Data for the recipes. Each function returns {"train": ..., "val": ...}, ready for `Trainer.fit`."""

from prectrain.data.folder import image_folder
from prectrain.data.small_images import fashion_mnist, mnist, mnist_sample
from prectrain.data.text import byte_text

__all__ = ["byte_text", "fashion_mnist", "image_folder", "mnist", "mnist_sample"]
