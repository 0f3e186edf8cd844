"""Each module's output and the gradient at it, against their shadows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.analysis.comparison import Stats
from prectrain.audit.shadow import Shadow
from prectrain.base.tensors import named_tensors


class Probes:
    """Adds up over passes. `outputs` and `gradients` are by module name, in the order in which modules finish."""

    def __init__(self) -> None:
        self.outputs: dict[str, Stats] = defaultdict(Stats)
        self.gradients: dict[str, Stats] = defaultdict(Stats)

    @contextmanager
    def attached(self, modules: Mapping[str, nn.Module], shadow: Shadow) -> Iterator[None]:
        def see(table: dict[str, Stats], name: str, tensor: Tensor | None) -> None:
            with shadow.inspecting():
                if tensor is not None and (pair := shadow.pair(tensor)):
                    table[name] += Stats.of(*pair)

        def leave(name: str, module: nn.Module, args: Any, output: Any) -> None:
            for _, tensor in named_tensors(output):
                see(self.outputs, name, tensor)
                if tensor.requires_grad:
                    hooks.enter_context(tensor.register_hook(partial(see, self.gradients, name)))

        with ExitStack() as hooks:
            for name, module in modules.items():
                if not isinstance(module, torch.jit.ScriptModule):  # TorchScript takes no hooks
                    hooks.enter_context(module.register_forward_hook(partial(leave, name)))
            yield
