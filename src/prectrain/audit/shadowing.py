"""Running an Engine's passes under a shadow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch

from prectrain.audit.shadow import Shadow
from prectrain.audit.store import Store, unwrapped
from prectrain.base.errors import notice
from prectrain.base.randomness import preserved_randomness
from prectrain.base.tensors import named_tensors
from prectrain.optim.scale import StepState
from prectrain.optim.weights import Weights
from prectrain.parallel.strategy import Strategy
from prectrain.parallel.world import World
from prectrain.passes.runner import Runner
from prectrain.passes.settings import Settings
from prectrain.precision.plan import Plan

Replay = Callable[[], Any]  # runs a step's batches again without an update, and returns its result


class Audited(Protocol):
    """What an audit uses of the Engine."""

    plan: Plan
    runner: Runner
    settings: Settings
    step_state: StepState
    strategy: Strategy
    weights: Weights
    world: World

    def rebuild(self, plan: Plan) -> None: ...


class Shadows:
    """Makes shadows that keep within a share of the memory that the run needs anyway.

    Attributes:
        is_watching: whether an audited pass is running, even if `audit=off` gives it no shadow.
        current: its shadow.
    """

    def __init__(self, engine: Audited) -> None:
        self.engine = engine
        self.is_watching = False
        self.current: Shadow | None = None
        self._peak = 0
        self._said_failure = False

    def new(self, *, bounded: bool = True, **options: Any) -> Shadow:
        """`options` are those of `Shadow`."""
        state, weights = self.engine.step_state, self.engine.weights
        store = Store(self._resident(), self._peak, bounded)
        store.expect(sum(_size(param) for param in set(weights.params.values()) if param.requires_grad))
        roots = {**self.engine.plan.roots, **weights.modules}
        return Shadow(
            roots, lambda: state.scale.value if state.scaling else None, weights.precise, store=store, **options
        )

    def _resident(self) -> int:
        weights = self.engine.weights
        held = [
            [param for root in self.engine.plan.roots.values() for param in root.parameters()],
            [*weights.extra.values()],
            [[*each.state.values()] for each in weights.optimizers],
        ]
        return sum(_size(tensor) for _, tensor in named_tensors(held))

    @contextmanager
    def watching(self, shadow: Shadow | None) -> Iterator[None]:
        """Run a block's passes eagerly, under `shadow`.

        A compiled pass has other bits than an eager one. So a compiled run takes these passes eagerly without a
        shadow too, and then ends on the same bits whether it is audited or not.
        """
        if self.is_watching:
            yield
            return
        runner = self.engine.runner
        self.is_watching, self.current = True, shadow
        runner.eagerly = shadow is not None or bool(self.engine.settings.compile)
        try:
            with shadow or nullcontext():
                yield
        finally:
            self.is_watching, self.current, runner.eagerly = False, None, False

    def finish(self, shadow: Shadow, result: Any) -> None:
        shadow.finish(result)
        repaired = {name.rpartition(".")[0] for name in self.engine.runner.scope.rulebook.frozen.due}
        shadow.faults[:] = [f for f in shadow.faults if f.kind != "stall" or f.value.site.layer not in repaired]
        self._peak = shadow.store.peak
        if shadow.failure and not self._said_failure:
            self._said_failure = True
            notice(
                f"the audit's fp32 shadow {shadow.failure}, so only a part of this pass was audited. The run goes "
                "on. To look at a smaller batch, use prectrain.diagnose, and to stop these attempts, audit=off."
            )

    def replay(self, replay: Replay, **options: Any) -> Shadow:
        """Return the finished shadow of a replay. The random generators stay where they are."""
        shadow = self.new(**options)
        with preserved_randomness(self.engine.plan.device), self.watching(shadow):
            result = replay()
        self.finish(shadow, result)
        return shadow


def _size(tensor: torch.Tensor) -> int:
    plain = unwrapped(tensor)
    return 0 if plain is None else plain.nbytes
