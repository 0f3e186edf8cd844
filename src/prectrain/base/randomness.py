"""The state of every global random generator, as values that a checkpoint can hold."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from prectrain.base.types import StateDict

CPU = torch.device("cpu")


def random_state(device: torch.device = CPU) -> StateDict:
    _, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest),
    }
    if device.type in ("cuda", "mps"):
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def set_random_state(state: StateDict, device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"].clone())
    if device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type].clone(), device)
    random.setstate(state["python"])
    keys, position, has_gauss, gauss = state["numpy"]
    np.random.set_state(("MT19937", keys.numpy().astype(np.uint32), position, has_gauss, gauss))


@contextmanager
def preserved_randomness(device: torch.device = CPU, generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Leave the global generators, and the given ones, after the block as they were before it."""
    state, states = random_state(device), [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        set_random_state(state, device)
        set_generator_states(generators, states)


def set_generator_states(generators: Sequence[torch.Generator], states: Sequence[torch.Tensor]) -> None:
    """A checkpoint may be of a loader with more generators or fewer."""
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state.clone())
