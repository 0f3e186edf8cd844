"""The Trainer: what users call, and what subclasses override."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.base.device import held_dtype, move
from prectrain.base.errors import PrectrainError, notice, one_of, whole_number
from prectrain.base.tensors import count_examples, map_tensors, widen
from prectrain.checkpoint import format as checkpoint
from prectrain.optim.schedules import Schedules
from prectrain.parallel import world as distributed
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy, as_policy
from prectrain.repair.mode import Lifted
from prectrain.repair.reporter import Repair
from prectrain.run import checks, evaluation
from prectrain.run.averages import Averages, as_number
from prectrain.run.callback import Callback
from prectrain.run.feed import Feed, check_batches
from prectrain.run.loop import Loop, Progress, Window
from prectrain.step import objective
from prectrain.step.engine import Engine
from prectrain.step.gradients import Gradients
from prectrain.step.guard import Watch
from prectrain.step.own_loop import OwnLoop
from prectrain.step.scope import patched

OptimizerSpec = Optimizer | Callable[..., Optimizer]


class Trainer:
    """Trains, evaluates and runs any `nn.Module` under a precision policy. The model is moved and cast in place.

    Args:
        model: any module.
        loss_fn: called as `loss_fn(output, *targets)`, in fp32. Optional where `compute_loss` is overridden
            or the model returns its loss.
        optimizer: a factory over parameters, a built optimizer, or a dict of those by submodule name.
        precision: fp32, bf16-amp, fp16-amp, bf16-pure, fp16-pure, or a `PrecisionPolicy`.
        device: auto (cuda, then mps, then cpu), or a device's name.
        callbacks: `Callback` objects.
        scheduler: a factory over the optimizer, or a dict of them by optimizer name.
        scheduler_interval: "step" or "epoch".
        metrics: by name, `fn(output, *targets)` or an object with `update`, `compute` and `reset`.
        frozen: by name, modules that are placed and planned but never trained.
        accumulate: batches in each step.
        clip_norm: the largest norm of each optimizer's gradients.
        compile: True, or options for `torch.compile`.
        strategy: auto, ddp or fsdp, for a job with several ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any] | None = None,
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
        compile: bool | Mapping[str, Any] = False,
        strategy: str = "auto",
    ) -> None:
        self.model, self.loss_fn, self.policy = model, loss_fn, as_policy(precision)
        self.callbacks = list(callbacks or ())
        self.metrics, self.frozen = checks.by_name("metrics", metrics), checks.by_name("frozen", frozen)
        self.accumulate, self.clip_norm = whole_number("accumulate", accumulate), clip_norm
        checks.check(self, compile)
        self.device = distributed.local_device(device)
        world = distributed.join(self.device)
        if one_of("strategy", strategy, ("auto", "ddp", "fsdp")) != "auto" and world.size == 1:
            notice(f"strategy={strategy} has only one process to work with. Start several with torchrun.")
        shard = strategy.strip().lower() == "fsdp" and world.size > 1
        engine = Engine(model, loss_fn, self.frozen, optimizer, self.policy, self.device, world, shard)
        self._bind(engine, Schedules(scheduler, scheduler_interval, engine.optimizers), compile)
        self.epoch = self.global_step = self.examples_seen = 0
        self.history: list[dict[str, float]] = []
        self.total_steps: int | None = None
        self.should_stop = False

    def _bind(self, engine: Engine, schedules: Schedules, compile: bool | Mapping[str, Any]) -> None:
        self._engine, self._compile = engine, compile
        if compile:
            engine.scope.compile({} if compile is True else compile)
        for metric in self.metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(self.device)
        self._gradients = Gradients(engine, schedules, self.accumulate, self.clip_norm)
        self._watch = Watch(self._gradients, self._rehearse)
        self._progress = Progress()
        self._logged: dict[str, Any] = {}
        self._metric_arguments: list[tuple[Any, ...]] = []
        self._turn: tuple[float, bool] | None = None  # inside fit: this batch's share, and whether to step
        self._own_loop = OwnLoop(self.accumulate)
        self._own_batch: Any = None  # outside fit: the last batch moved, whose weight the next backward has
        self._said_float64 = False

    # What subclasses override. Each runs under the policy, on a batch that is on the device.

    def forward(self, batch: Any) -> Any:
        """Call the model."""
        inputs = objective.split_batch(batch)[0]
        output = self._engine.scope.try_plainly(self.model, inputs)
        return objective.call_model(self.model, inputs) if output is None else output

    def compute_loss(self, batch: Any) -> Any:
        """Return the loss: a tensor, or a tuple or dict of terms, which are summed unless one is "loss"."""
        output = self.forward(batch)
        if self.loss_fn is None:
            if (loss := objective.own_loss(output)) is None:
                raise objective.no_loss(output)
            return loss
        if objective.is_stock_loss(self.loss_fn):
            output = objective.prediction(output)
        scope, scored = self._engine.scope, self._scored(output, batch)
        if (loss := scope.try_plainly(self.loss_fn, *scored)) is not None:
            return loss
        with scope.computing_in(torch.float32):
            return objective.call_checked(self.loss_fn, *scored)

    def batch_weight(self, batch: Any) -> float:
        """Return what a batch counts for in accumulation and averages. This one is called before the move."""
        return count_examples(batch)

    def train_step(self, batch: Any) -> Any:
        """Train on one batch. What this returns is only logged."""
        loss = self.compute_loss(batch)
        self.backward(loss)
        self.step()
        return loss if isinstance(loss, Tensor) else objective.loss_terms(loss)[1]

    def eval_step(self, batch: Any) -> Mapping[str, Any] | None:
        """Return values to average over the validation data, by name."""
        outputs: list[Any] = []
        forward, values = self.forward, {}

        def recording(*args: Any, **kwargs: Any) -> Any:
            outputs.append(forward(*args, **kwargs))
            return outputs[-1]

        if (
            self.loss_fn is not None
            or not self.metrics
            or type(self).compute_loss is not Trainer.compute_loss
        ):
            with patched([(self, "forward", recording)]):  # so that metrics need no second pass
                values = objective.loss_terms(self.compute_loss(batch))[1]
        elif (loss := objective.own_loss(recording(batch))) is not None and isinstance(batch, Mapping):
            values = objective.loss_terms(loss)[1]
        if self.metrics:
            scored = self._scored(objective.prediction(outputs[0] if outputs else forward(batch)), batch)
            self._metric_arguments.append(scored)
            with self._engine.scope.computing_in(torch.float32):
                for name, metric in self.metrics.items():
                    if not evaluation.is_metric_object(metric):
                        values[name] = objective.call_checked(metric, *scored)
        return values

    # What subclasses call, and people who keep their own loop.

    def to_device(self, batch: Any) -> Any:
        """Return `batch` with every tensor on the device, in the dtype that it had."""
        if self._turn is None and self.accumulate > 1:
            self._own_batch = batch
        return self._move(batch)

    def autocast(self) -> AbstractContextManager[None]:
        """Return a context in which the model and the loss run under the policy, with its repairs."""
        return self._engine.scope.forward()

    def backward(
        self, loss: Any, optimizer: Optimizer | str | None = None, *, retain_graph: bool = False
    ) -> None:
        """Backpropagate, into the parameters of one optimizer if it is given."""
        with Lifted(self._engine.scope.mode):
            names = self._gradients.names(optimizer)
            share, last = self._turn or self._own_turn(names[0])
            total = objective.loss_terms(loss)[0]
            self._gradients.backward(
                total, None if optimizer is None else names[0], share, last, retain_graph
            )

    def step(self, optimizer: Optimizer | str | None = None) -> bool:
        """Unscale, clip, step and zero, once every `accumulate` batches. Return whether weights moved."""
        scope = self._engine.scope
        with Lifted(scope.mode), scope.computing_in(torch.float32):
            names = self._gradients.names(optimizer)
            if self._turn is not None:
                return self._turn[1] and self._gradients.step(names)
            return self._own_step(names)

    def log(self, name: str, value: Any) -> None:
        """Record a value, to be averaged under train/`name` or val/`name`."""
        self._logged[name] = value.detach() if isinstance(value, Tensor) else value

    # Whole runs.

    def fit(
        self,
        train: Iterable[Any],
        val: Iterable[Any] | None = None,
        epochs: int | None = None,
        *,
        max_steps: int | None = None,
        val_every: int | None = None,
        resume: str | os.PathLike[str] | None = None,
    ) -> list[dict[str, float]]:
        """Train until `epochs` or `max_steps`, which are totals, and return the history.

        With neither, train for one more epoch. Validation follows each epoch, or every `val_every` steps.
        `resume` is a checkpoint's path, or "auto" for the Checkpoint callback's last one, if there is one.
        """
        self._gradients.names(None)
        self._engine.check_dtypes()
        check_batches("train", train)
        if val is not None:
            check_batches("val", val)
        elif val_every is not None:
            raise PrectrainError("val_every was given, but no validation data. Pass val= too.")
        epochs = None if epochs is None else whole_number("epochs", epochs, 0)
        max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 0)
        val_every = None if val_every is None else whole_number("val_every", val_every)
        if resume is not None and (path := checkpoint.find(self, resume)):
            self.load(path)
        checkpoint.restore_randomness(self)
        if epochs is None and max_steps is None:
            epochs = self.epoch + 1
        Loop(self, train, val, epochs, max_steps, val_every).run()
        return list(self.history)

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """Return the loss and each metric, averaged over `batches`."""
        check_batches("batches", batches)
        return self._evaluate(Feed(batches, self._engine.world, exact=True))

    def predict(self, batches: Iterable[Any]) -> list[Any]:
        """Return the output for each batch, on the CPU, with half precision widened."""
        check_batches("batches", batches)
        return evaluation.predict(self, batches)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, atomically. With several ranks, call this on all of them."""
        checkpoint.save(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Load a checkpoint saved under any policy or device, or a plain state_dict or safetensors file."""
        checkpoint.load(self, path)

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    @property
    def repairs(self) -> list[Repair]:
        return list(self._engine.scope.report.repairs)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """By submodule name. One that was given alone is under "model"."""
        return self._engine.optimizers

    @property
    def skipped_steps(self) -> int:
        return self._watch.skipped

    @property
    def is_main(self) -> bool:
        return self._engine.world.is_main

    @property
    def world_size(self) -> int:
        return self._engine.world.size

    # The inside of one step.

    def _train_window(self, window: Window) -> Averages:
        averages = Averages()
        try:
            for index, (batch, weight, share) in enumerate(window, start=1):
                self._turn = share, index == len(window)
                values = self._run(self.train_step, batch)
                if weight:
                    averages.add(values, weight)
        finally:
            self._turn = None
            if self._engine.sharding:
                self._engine.sharding.reshard()
        return averages

    def _run(self, method: Callable[[Any], Any], batch: Any) -> dict[str, Any]:
        """Call a step method on a batch under the policy, and return what it logged and returned."""
        batch, self._logged = self.to_device(batch), {}
        with self.autocast():
            result = method(batch)
        if isinstance(result, (Tensor, float, int)):
            self._logged["loss"] = result
        elif isinstance(result, Mapping):
            self._logged.update(result)
        elif result is not None:
            self._logged.update(objective.loss_terms(result)[1])
        return {name: as_number(name, value) for name, value in self._logged.items()}

    def _rehearse(self, batch: Any) -> None:
        """Run `train_step` without stepping, so that hooks can watch its forward and backward passes."""
        buffers = [(buffer, buffer.clone()) for buffer in self._engine.buffers()]
        self._turn = 1.0, False
        self._engine.scope.cool()
        try:
            self._run(self.train_step, batch)
        finally:
            self._turn = None
            self._gradients.discard()
            for buffer, saved in buffers:
                buffer.copy_(saved)

    def _evaluate(self, feed: Feed) -> dict[str, float]:
        return evaluation.evaluate(self, feed)

    def _scored(self, output: Any, batch: Any) -> tuple[Any, ...]:
        """The arguments of a loss or a metric."""
        scored = (output, *objective.split_batch(batch)[1])
        return map_tensors(widen, scored) if self._engine.plan._halves else scored

    def _weigh(self, batch: Any) -> float:
        weight = float(self.batch_weight(batch))
        if not 0 <= weight < math.inf:
            raise PrectrainError(
                f"batch_weight must return a finite number of at least 0, but returned {weight}."
            )
        return weight

    def _move(self, batch: Any) -> Any:
        return map_tensors(self._move_tensor, batch, self._move_object)

    def _move_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        if held_dtype(tensor.dtype, self.device) != tensor.dtype and not self._said_float64:
            self._said_float64 = True
            notice(f"{self.device.type} has no double precision, so such tensors in batches become 32-bit.")
        return move(tensor, self.device)

    def _move_object(self, value: Any) -> Any:
        """Batch classes of other libraries, such as graphs, know how to move themselves."""
        return value.to(self.device) if callable(getattr(value, "to", None)) else value

    def _own_turn(self, name: str) -> tuple[float, bool]:
        return self._own_loop.turn(name, 1.0 if self._own_batch is None else self._weigh(self._own_batch))

    def _own_step(self, names: Sequence[str]) -> bool:
        if (correction := self._own_loop.close(names)) is None:
            return False
        moved = self._gradients.step(names, correction)
        self.global_step += next(iter(self.optimizers)) in names
        self._watch.after_step(self.global_step, (), None)
        self._watch.before_step()
        return moved
