"""The Trainer: what users call, and what subclasses override."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.audit import Finding
from prectrain.base.errors import PrectrainError
from prectrain.base.modules import patched
from prectrain.base.tensors import count_examples
from prectrain.base.types import Batch, Keys, Loss, LossFn, Options, Output
from prectrain.parallel.world import join_job, local_device
from prectrain.passes.settings import Settings
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy, as_policy
from prectrain.rules.reporter import Repair
from prectrain.run import evaluation, snapshot
from prectrain.run.accumulation import own_loop_watch, own_loop_weight
from prectrain.run.attributes import Progress, Setting
from prectrain.run.callback import Callback, checked_callbacks
from prectrain.run.loader import ResumableLoader, check_batches
from prectrain.run.loop import Loop, RunLength
from prectrain.run.metrics import checked_metrics
from prectrain.run.state import RunState
from prectrain.step import convert, objective
from prectrain.step.batch import call_checked
from prectrain.step.engine import Engine

OptimizerSpec = Optimizer | Callable[..., Optimizer]


class Trainer:
    """Trains, evaluates and runs any `nn.Module` under a precision policy. The model is moved and cast in place.

    Args:
        model: any module.
        loss_fn: called as `loss_fn(output, *targets)`, in fp32. Optional where `compute_loss` is overridden
            or the model returns its loss.
        optimizer: a factory over parameters, a built optimizer, or a dict of those by submodule name.
        precision: fp32, bf16-amp, fp16-amp, fp8-amp, bf16-pure, fp16-pure, fp8-pure, or a `PrecisionPolicy`.
        device: auto (cuda, then mps, then cpu), or a device's name.
        callbacks: `Callback` objects.
        scheduler: a factory over the optimizer, or a dict of them by optimizer name.
        scheduler_interval: "step" or "epoch".
        metrics: by name, `fn(output, *targets)` or an object with `update`, `compute` and `reset`.
        frozen: by name, modules that are placed and planned but never trained.
        accumulate: batches in each step.
        clip_norm: the largest norm of each optimizer's gradients.
        compile: True, "auto" for wherever that works, or options for `torch.compile`.
        cuda_graph: True, or "auto" for wherever that is safe, to replay each training pass as a CUDA graph.
        strategy: auto, ddp or fsdp, for a job with several ranks.
        rank_data: whether each rank is given the "same" data or its part of data that is "split" already, or
            "auto" to find out. A dict says it for "train" and "val" apart.
        inputs: the key or attribute of a batch that the model takes, or a list of them.
        targets: the same for what the loss and the metrics take after the model's output.
        param_groups: optimizer options, or {"frozen": True}, by the patterns that a policy's `layers` takes.
        memory: "auto" to save memory only when a step does not fit, a size such as "6GB", "min" or "off".
    """

    _engine: Engine
    _run: RunState

    # Assigning one of these takes effect from the next step.
    policy = Setting()
    loss_fn = Setting()
    frozen = Setting()
    accumulate = Setting()
    clip_norm = Setting()
    memory = Setting()

    epoch = Progress()
    global_step = Progress()
    examples_seen = Progress()
    history = Progress()
    total_steps = Progress()
    should_stop = Progress()

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn | None = None,
        optimizer: OptimizerSpec | Mapping[str, OptimizerSpec] | None = None,
        precision: str | PrecisionPolicy = "fp32",
        device: str | torch.device = "auto",
        callbacks: Iterable[Callback] = (),
        *,
        scheduler: Any = None,
        scheduler_interval: str = "step",
        metrics: Mapping[str, Any] | None = None,
        frozen: Mapping[str, nn.Module] | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        compile: bool | str | Options = False,
        cuda_graph: bool | str = False,
        strategy: str = "auto",
        rank_data: str | Mapping[str, str] = "auto",
        inputs: Keys = None,
        targets: Keys = None,
        param_groups: Mapping[str, Options] | None = None,
        memory: str = "auto",
    ) -> None:
        self.model, self.callbacks, self.metrics = (model, checked_callbacks(callbacks), checked_metrics(metrics))
        settings = Settings(
            model,
            loss_fn,
            frozen or {},
            as_policy(precision),
            optimizer=optimizer,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            accumulate=accumulate,
            clip_norm=clip_norm,
            compile=compile,
            cuda_graph=cuda_graph,
            strategy=strategy,
            rank_data=rank_data,
            inputs=inputs,
            targets=targets,
            param_groups=param_groups,
            memory=memory,
        )
        self.device = local_device(device)
        world = join_job(self.device)
        with world.together("Trainer()"):
            attach(self, Engine(settings, self.device, world))

    # What subclasses override. Each runs under the policy, on a batch that is on the device.

    def forward(self, batch: Batch) -> Output:
        """Call the model."""
        return self._engine.layout.call(self.model, batch, own_loss=self.loss_fn is None)

    def compute_loss(self, batch: Batch) -> Loss:
        """Return the loss: a tensor, or a tuple or dict of terms, which are summed unless one is "loss"."""
        output, loss_fn = self.forward(batch), self.loss_fn
        if loss_fn is None:
            if (loss := objective.own_loss(output)) is None:
                raise objective.no_loss(output)
            return loss
        if not isinstance(output, Tensor) and objective.is_stock_loss(loss_fn):
            output = objective.prediction(output)
        with self._engine.context.computing_in(torch.float32):
            return call_checked(loss_fn, *self._engine.scored(output, batch, loss_fn))

    def batch_weight(self, batch: Batch) -> float:
        """Return what a batch counts for in accumulation and averages. This one is called before the move."""
        layout = self._engine.layout
        is_opaque = layout.is_named and not hasattr(batch, "num_graphs")
        return count_examples((is_opaque and layout.named_parts(batch)) or batch)

    def train_step(self, batch: Batch) -> Any:
        """Train on one batch. What this returns is only logged."""
        loss = self.compute_loss(batch)
        self.backward(loss)
        self.step()
        return loss if isinstance(loss, Tensor) else objective.loss_terms(loss)[1]

    def eval_step(self, batch: Batch) -> Mapping[str, Any] | None:
        """Return values to average over the validation data, by name."""
        outputs: list[Output] = []
        forward, values = self.forward, {}

        def recording(*args: Any, **kwargs: Any) -> Any:
            outputs.append(forward(*args, **kwargs))
            return outputs[-1]

        if self.loss_fn is not None or not self.metrics or type(self).compute_loss is not Trainer.compute_loss:
            with patched([(self, "forward", recording)]):  # so that metrics need no second pass
                values = objective.loss_terms(self.compute_loss(batch))[1]
        elif (loss := objective.own_loss(recording(batch))) is not None and isinstance(batch, Mapping):
            values = objective.loss_terms(loss)[1]
        if self.metrics:
            output = objective.prediction(outputs[0] if outputs else forward(batch))
            with self._engine.context.computing_in(torch.float32):
                values |= self._run.metrics.score(self.metrics, self._engine, output, batch)
        return values

    # What subclasses call, and people who keep their own loop.

    def to_device(self, batch: Batch) -> Batch:
        """Return `batch` with every tensor on the device, in the dtype that it had."""
        return self._engine.to_device(batch)

    def autocast(self) -> AbstractContextManager[None]:
        """Return a context in which the model and the loss run under the policy, with its repairs."""
        return self._engine.autocast(partial(own_loop_watch, self, self._engine))

    def backward(self, loss: Loss, optimizer: Optimizer | str | None = None, *, retain_graph: bool = False) -> None:
        """Backpropagate, into the parameters of one optimizer if it is given."""
        self._engine.backward(loss, optimizer, retain_graph, partial(own_loop_weight, self, self._engine, loss=loss))

    def step(
        self, optimizer: Optimizer | str | None = None, *, closure: Callable[[], Loss] | None = None
    ) -> bool | Tensor:
        """Unscale, clip, step and zero, once every `accumulate` batches. Return whether weights moved.

        Under loss scaling off the CPU, that is a flag on the device, and testing it waits for the device.
        `closure` returns the loss, for an optimizer that evaluates it again. `fit` needs none: it repeats `train_step`.
        """
        step = partial(self._engine.step, optimizer, self._run.count_step, closure)
        return self._engine.runner.around_step(step)

    def log(self, name: str, value: Any) -> None:
        """Record a value, to be averaged under train/`name` or val/`name`."""
        self._engine.logged[name] = value.detach() if isinstance(value, Tensor) else value

    # What callbacks call.

    def weights(self, trainable_only: bool = False, *, live: bool = False) -> dict[str, Tensor]:
        """Return a copy of each parameter by name, at the best precision held. Under fsdp, call it on every rank.

        Args:
            trainable_only: leave out frozen weights, unless something has written to them.
            live: for use at every step. Nothing is copied, gathered or checked for writes, so the values hold
                only until the next update, and a shard is a DTensor.
        """
        weights = self._engine.weights
        if live:
            return weights.values(name for name, p in weights.params.items() if p.requires_grad or not trainable_only)
        frozen = weights.frozen() if trainable_only else ()
        return weights.copies(name for name in weights.params if name not in frozen)

    def gradients(self) -> dict[str, Tensor]:
        """Return a copy of each gradient by name, as fp32 would hold it before clipping. Call it on every rank.

        They are unscaled, and summed over the micro-batches and the ranks, from `backward` until `step`.
        """
        return self._engine.true_gradients()

    def step_applied(self) -> bool | Tensor:
        """Return whether the last step of `fit` skipped no update: off the CPU, as a flag that is not waited for."""
        return self._engine.supervisor.applied

    def swap_weights(self, weights: Mapping[str, Any]) -> None:
        """Put other weights or buffers in the model, by name, until validation ends or training goes on."""
        self._engine.weights.swap_in(weights)

    # Whole runs.

    def fit(
        self,
        train: Iterable[Batch],
        val: Iterable[Batch] | Mapping[str, Iterable[Batch]] | None = None,
        epochs: int | None = None,
        *,
        max_steps: int | None = None,
        val_every: int | None = None,
        resume: str | os.PathLike[str] | None = None,
    ) -> list[dict[str, float]]:
        """Train until `epochs` or `max_steps`, which are totals, and return the history.

        With neither, train for one more epoch. Validation follows each epoch, or every `val_every` steps.
        `val` may be a dict of named sets. `resume` is a checkpoint's path, or "auto" for the newest whole one
        of the Checkpoint callback, if there is one.
        """
        with self._engine.world.together("fit"):
            self._engine.updater.names(None)
            self._engine.check_placed(self.device)
            check_batches("train", train)
            if val is None and val_every is not None:
                raise PrectrainError("val_every was given, but no validation data. Pass val= too.")
            limits = RunLength(epochs, max_steps, val_every)
            Loop(self, self._engine, self._run, limits).run(train, val, resume)
        return list(self.history)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Return the loss and each metric, averaged over `batches`."""
        _before_inference(self, batches)
        engine = self._engine
        with engine.world.together("evaluate"):
            loader = ResumableLoader(batches, engine.world, engine.settings.rank_data["val"], "evaluation")
            return evaluation.evaluate(self, engine, self._run.metrics, loader)

    def predict(self, batches: Iterable[Batch]) -> list[Output]:
        """Return the output for each batch, on the CPU, with half precision upcast."""
        _before_inference(self, batches)
        return evaluation.predict(self, self._engine, batches)

    def save(self, path: str | os.PathLike[str], *, trainable_only: bool = False, sharded: bool | None = None) -> None:
        """Write a checkpoint, atomically, and if asked without frozen weights. Call this on every rank.

        Under fsdp each rank writes its own shards if `sharded`, which by default is if `path` has no suffix.
        """
        snapshot.save(path, self._engine, self._run, self.callbacks, trainable_only, sharded)

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> None:
        """Load a checkpoint saved under any policy or device, or a plain state_dict or safetensors file.

        Without `strict`, take the weights that fit from another model's file, and list the rest in a warning.
        """
        snapshot.load(path, self._engine, self._run, self.callbacks, strict)

    @property
    def plan(self) -> Plan:
        return self._engine.current_plan()

    @property
    def repairs(self) -> list[Repair]:
        return list(self._engine.report.repairs)

    @property
    def findings(self) -> list[Finding]:
        """What the audit has found to be far off fp32."""
        return list(self._engine.auditor.findings)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """By submodule name. One that was given alone is under "model"."""
        return self._engine.optimizers

    @property
    def skipped_steps(self) -> int:
        return self._engine.scaler.skipped

    @property
    def is_main(self) -> bool:
        return self._engine.world.is_main

    @property
    def world_size(self) -> int:
        return self._engine.world.size


def _before_inference(trainer: Trainer, batches: Iterable[Batch]) -> None:
    check_batches("batches", batches)
    trainer._engine.check_placed(trainer.device)
    if not trainer.global_step:  # a Trainer that never trains must not take the weights' fp32 values with it
        convert.keep_originals(trainer._engine.weights)


# For `diagnose`, `tune` and `export`, which run a Trainer's methods outside its loop.


def engine_of(trainer: Trainer) -> Engine:
    return trainer._engine


def attach(trainer: Trainer, engine: Engine) -> None:
    """Give `trainer` an engine, and a run that has not begun."""
    trainer._engine, trainer._run = engine, RunState()
    engine.owner = weakref.ref(trainer)
    trainer._run.running_values.remember_initial(engine)
