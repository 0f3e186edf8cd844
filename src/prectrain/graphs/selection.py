"""Choosing the runner for `compile` and `cuda_graph`."""

from collections.abc import Mapping

import torch

from prectrain.base.errors import PrectrainError, warn
from prectrain.graphs.cuda import BACKENDS
from prectrain.graphs.graphed import GraphedRunner, fallback, refusal
from prectrain.optim.weights import Weights
from prectrain.passes.compiler import Compiler
from prectrain.passes.context import PrecisionContext
from prectrain.passes.outcome import Trial
from prectrain.passes.runner import Runner
from prectrain.passes.settings import Settings


def check_graphs(settings: Settings, device: torch.device) -> None:
    """Refuse `cuda_graph=True` on a device without graphs, before the model is touched."""
    if settings.cuda_graph is True and device.type not in BACKENDS:
        raise PrectrainError(
            f"cuda_graph=True needs a CUDA GPU, but the device is {device}. "
            "With cuda_graph=auto, graphs are used where there is one."
        )


def runner_for(settings: Settings, context: PrecisionContext, weights: Weights, trial: Trial) -> Runner:
    options, device, required = settings.compile, context.plan.device, settings.cuda_graph is True
    compiler = (
        Compiler(context, options if isinstance(options, Mapping) else {}, options != "auto") if options else None
    )
    if not settings.cuda_graph or device.type not in BACKENDS or not weights.optimizers:
        return Runner(context, compiler)
    if blocker := _blocker(weights, compiler, required):
        if required:
            raise PrectrainError(refusal(blocker))
        if weights.strategy.world.is_main:
            warn(fallback(blocker))
        return Runner(context, compiler)
    # A replay fires no autograd hook, and the ranks must exchange alike whether each replays or not.
    weights.strategy.overlap = False
    return GraphedRunner(context, compiler, BACKENDS[device.type](device), weights, trial, required)


def _blocker(weights: Weights, compiler: Compiler | None, required: bool) -> str | None:
    if compiler and compiler.makes_cuda_graphs:
        return "these options have torch.compile make CUDA graphs of its own"
    if weights.strategy.shards:
        return "fsdp gathers weights from hooks, which a replay does not run"
    if weights.strategy.world.size > 1 and not required:
        return "with one, the all-reduce could not overlap the backward pass. cuda_graph=True accepts that"
    return None
