"""Data for the recipes. Each function returns {"train": ..., "val": ...}, ready for `Trainer.fit`."""

from prectrain.data.images import augmented_images, image_folder
from prectrain.data.labelled import labelled_text
from prectrain.data.small_images import fashion_mnist, mnist, mnist_sample
from prectrain.data.text import byte_text, token_text

__all__ = [
    "augmented_images",
    "byte_text",
    "fashion_mnist",
    "image_folder",
    "labelled_text",
    "mnist",
    "mnist_sample",
    "token_text",
]
