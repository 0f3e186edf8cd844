"""Sizes in bytes, and telling that memory has run out."""

import torch

_MESSAGES = (
    "out of memory",  # MPS, and CUDA outside torch's allocator
    "can't allocate memory",  # the CPU's allocator
    "not enough memory",  # the same on Windows
    "Cannot allocate memory",
    "std::bad_alloc",
    "_ALLOC_FAILED",  # cuBLAS and cuDNN
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _MESSAGES)


def format_bytes(size: float) -> str:
    """Return a size to three digits, in a form that `memory=` reads."""
    size = float(f"{size:.3g}")
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:g} {name}"
