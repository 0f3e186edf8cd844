"""Putting savings in force for one pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import nn

from prectrain.base.modules import Patch, patched
from prectrain.memory.blocks import Forward, Survey, block_patches, find_blocks
from prectrain.memory.logits import ChunkedLoss, head_widths
from prectrain.passes.compiler import Compiler
from prectrain.precision.savings import Savings


class Saver:
    """Knows a model's heads and blocks. Its weights are `sharded` if they are freed after their module's call."""

    def __init__(self, roots: Mapping[str, nn.Module], sharded: bool) -> None:
        self.sharded, self.is_in_force = sharded, False
        self.head_widths = head_widths(roots.values())
        self.blocks = find_blocks(roots, self.head_widths)
        configs = (vars(module).get("config") for root in roots.values() for module in root.modules())
        # A transformers model fills a cache of keys and values even in training, which a second run would add to.
        self._no_caches: list[Patch] = [
            (config, "use_cache", False) for config in configs if getattr(config, "use_cache", None) is True
        ]
        self._compiled: dict[tuple[Compiler, str], Forward] = {}

    @contextmanager
    def in_force(
        self, savings: Savings, survey: Survey | None = None, compiler: Compiler | None = None
    ) -> Iterator[None]:
        compiled, chunked = None, None
        patches: list[Patch] = [(self, "is_in_force", True)]
        if compiler and (savings.chunked_loss or savings.recomputed):  # the tracer cannot follow either
            patches.append((compiler, "by_block", True))
            compiled = partial(self._compiled_block, compiler)
        patches += block_patches(self.blocks, set(savings.recomputed), compiled, survey)
        if savings.recomputed or savings.micro_batches > 1:
            patches += self._no_caches
        if savings.chunked_loss and self.head_widths:
            chunked = ChunkedLoss(self.head_widths, self.sharded, savings.chunk_share)
        with patched(patches), chunked or nullcontext():
            yield
        if survey and chunked and chunked.used:
            survey.chunked = True

    def _compiled_block(self, compiler: Compiler, name: str, forward: Forward) -> Forward:
        if (compiler, name) not in self._compiled:
            self._compiled[compiler, name] = compiler.compile(lambda *args, **kwargs: forward(*args, **kwargs))
        return self._compiled[compiler, name]
