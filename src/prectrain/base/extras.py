"""Libraries that only some features need."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from prectrain.base.errors import PrectrainError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, which pyproject.toml lists under the optional dependencies `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise  # the library is there, and one of its own imports is not
        raise PrectrainError(
            f"This needs {module}, which is not installed. Run 'pip install {module}', or install "
            f"prectrain with its extra: prectrain[{extra}]."
        ) from None


@contextmanager
def from_hub(key: str, name: str) -> Iterator[None]:
    """Explain a pretrained model that cannot be found or fetched inside the block."""
    try:
        yield
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise PrectrainError(
            f"Could not load {name}: {cause}\nSet {key} to a model on the Hugging Face Hub, or to its folder."
        ) from None
