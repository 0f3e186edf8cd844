"""Libraries that only some features need."""

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from prectrain.base.errors import PrectrainError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The arguments of `from_pretrained` that say which files to read, and how to get them.
_WHICH_FILES = ("revision", "code_revision", "subfolder", "gguf_file", "trust_remote_code")
_HUB_OPTIONS = (*_WHICH_FILES, "cache_dir", "token", "local_files_only", "force_download", "proxies")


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


def load_tokenizer(name: str, model_options: Mapping[str, object] | None = None) -> "PreTrainedTokenizerBase":
    """Load the tokenizer of the Hugging Face model that `from_pretrained(name, **model_options)` gives."""
    options = {key: value for key, value in (model_options or {}).items() if key in _HUB_OPTIONS}
    transformers = import_extra("transformers", "text")
    with from_hub("data.tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), **options)
    if tokenizer.pad_token is None:  # decoders have none
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
