"""The schedule of `fit`: windows, epochs, validations and the rows of the history."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.randomness import preserved_randomness
from prectrain.base.tensors import count_examples
from prectrain.run.averages import Averages, LazyLogs
from prectrain.run.feed import Feed, Position
from prectrain.run.signals import Interrupts, exception_for

if TYPE_CHECKING:
    from prectrain.trainer import Trainer

Window = list[tuple[Any, float, float]]  # each batch with its weight, and its share of the step's gradient


@dataclass
class Progress:
    """What a run has done, besides its counters and history."""

    position: Position = field(default_factory=Position)
    averages: Averages = field(default_factory=Averages)  # of the steps since the last row
    validated_at: int = 0
    provisional: bool = False  # the last row exists only because a run stopped there
    random: dict[str, Any] | None = None  # from a checkpoint, until training goes on
    val_generators: list[Tensor] | None = None  # the validation loader's own, after its last pass
    feed: Feed | None = None
    between_steps: bool = True


class Loop:
    def __init__(
        self,
        trainer: "Trainer",
        train: Any,
        val: Any,
        epochs: int | None,
        max_steps: int | None,
        val_every: int | None,
    ) -> None:
        self.trainer, self.world, self.progress = trainer, trainer._engine.world, trainer._progress
        self.epochs, self.max_steps, self.val_every = epochs, max_steps, val_every
        previous = self.progress.feed
        self._carry_on = previous is not None and previous.source is train and isinstance(train, Iterator)
        if (
            previous is not None
            and previous.source is train
            and previous.stateful
            and self.progress.position.taken
        ):
            self.progress.position.loader = self.progress.position.loader or train.state_dict()
        self.feed = self.progress.feed = Feed(train, self.world)
        self.val = None if val is None else Feed(val, self.world, exact=True)
        self.length = self.feed.length()
        self.interrupts = Interrupts()
        self.callbacks = sorted(
            trainer.callbacks, key=lambda callback: getattr(callback, "_saves_others", False)
        )
        self._filler: Any = None

    def run(self) -> None:
        trainer, first_step = self.trainer, self.trainer.global_step
        self._plan_length()
        trainer.should_stop = False
        with trainer._engine.scope.session(), self.interrupts:
            try:
                self._emit("on_fit_start")
                self._train()
                trainer._watch.finish(trainer.global_step - first_step)
                self._last_row()
                self._stop_if_asked()
            except BaseException as error:
                trainer._gradients.discard()
                self._emit("on_exception", error)
                raise
            finally:
                self.feed.close()
            self._emit("on_fit_end")

    def _plan_length(self) -> None:
        trainer, schedules = self.trainer, self.trainer._gradients.schedules
        per_epoch = -(-self.length // trainer.accumulate) if self.length else None
        limits = [self.max_steps, self.epochs * per_epoch if per_epoch and self.epochs is not None else None]
        trainer.total_steps = total = min((limit for limit in limits if limit is not None), default=None)
        schedules.start(total, -(-total // per_epoch) if total and per_epoch else self.epochs)
        if schedules.plateaus and self.val is None:
            raise PrectrainError("ReduceLROnPlateau follows val/loss, but fit was given no validation data.")

    def _train(self) -> None:
        trainer, progress = self.trainer, self.progress
        if not trainer.model.training:  # otherwise, modules that the user has put in eval mode stay so
            trainer.model.train()
        for module in trainer.frozen.values():
            module.eval()
        if self.val is not None and self.val.persistent and progress.validated_at:
            with preserved_randomness(trainer.device):  # only the first pass draws a seed for the workers
                iter(self.val)
        if self.val is not None and progress.val_generators:
            self.val.set_generator_states(progress.val_generators)
        while not self._done() and (self.epochs is None or trainer.epoch < self.epochs):
            if progress.provisional:
                trainer.history.pop()
                progress.provisional = False
            self.feed.open(trainer.epoch, progress.position, trainer.device, self._carry_on)
            if not self._epoch():
                break
            self._end_epoch()

    def _done(self) -> bool:
        return self.trainer.should_stop or (
            self.max_steps is not None and self.trainer.global_step >= self.max_steps
        )

    def _epoch(self) -> bool:
        """Train until the data ends, and return True, or until the run does."""
        position = self.progress.position
        while True:
            at_end = position.exhausted or (self.length is not None and position.taken >= self.length)
            if not at_end:
                if self._validation_due():
                    self._validate()
                self._stop_if_asked()
                if self._done():
                    return False
            window = self._next_window()
            if window is None:
                if position.taken:
                    return True
                raise self._empty()
            if window:
                self._step(window)

    def _empty(self) -> PrectrainError:
        if self.trainer.epoch:
            return PrectrainError(
                f"The training data at {user_line()} is empty in epoch {self.trainer.epoch + 1}. A generator "
                "can be read only once: pass a list, a DataLoader or another object with __iter__."
            )
        return PrectrainError(
            f"The training data at {user_line()} is empty: it gave no batches. Check the data set, and that "
            "drop_last does not drop its only batch."
        )

    def _next_window(self) -> Window | None:
        """Fetch a step's batches first, so that each one's share is known, even in a short last window."""
        trainer, position = self.trainer, self.progress.position
        try:
            batches = [] if position.exhausted else self.feed.take(trainer.accumulate, position)
        except RuntimeError:
            if self.interrupts.received:  # the signal has killed the loader's workers too
                raise exception_for(self.interrupts.received) from None
            raise
        weights = [trainer._weigh(batch) for batch in batches]
        by_rank, examples = zip(*self.world.gather((weights, sum(map(count_examples, batches)))), strict=True)
        trainer.examples_seen += sum(examples)
        count = max(map(len, by_rank))
        position.taken += count
        position.exhausted = count < trainer.accumulate
        if not count:
            return None
        total = sum(map(sum, by_rank)) / self.world.size
        # A batch that counts for nothing, such as one with every label masked, would have a NaN mean.
        window = [(batch, w, w / total) for batch, w in zip(batches, weights, strict=True) if w]
        if self.world.size > 1:
            window += self._padding(window, [sum(map(bool, each)) for each in by_rank])
        return window

    def _padding(self, window: Window, counts: list[int]) -> Window:
        """Every rank must join every exchange, so one that is short of batches repeats one at weight zero."""
        self._filler = window[-1][0] if window else self._filler
        if min(counts) == 0 < max(counts):
            offers = self.world.gather(self._filler if self.world.rank == counts.index(max(counts)) else None)
            self._filler = offers[counts.index(max(counts))]
        return [(self._filler, 0.0, 0.0)] * (max(counts) - len(window))

    def _step(self, window: Window) -> None:
        trainer, progress = self.trainer, self.progress
        progress.between_steps = False
        trainer._watch.before_step()
        averages = trainer._train_window(window)
        logs = averages.means("train/")
        trainer.global_step += 1
        skipped = trainer.skipped_steps
        trainer._watch.after_step(trainer.global_step, [item[0] for item in window], logs.get("train/loss"))
        if trainer.skipped_steps == skipped or all(abs(value) < float("inf") for value in logs.values()):
            progress.averages.merge(averages)
        if self.world.size > 1:
            self.world.copy_from_main(trainer._engine.buffers())
        progress.between_steps = True
        if self.callbacks:
            logs = {**self._counters(trainer.epoch + 1), **logs}
            self._emit("on_step_end", logs if trainer.device.type == "cpu" else LazyLogs(logs))

    def _counters(self, epoch: int) -> dict[str, float]:
        trainer = self.trainer
        counters: dict[str, float] = {"epoch": epoch, "step": trainer.global_step}
        for name, optimizer in trainer.optimizers.items():
            if (rate := optimizer.param_groups[0].get("lr")) is not None:
                counters["lr" if len(trainer.optimizers) == 1 else f"lr/{name}"] = float(rate)
        if scale := trainer._gradients.scale:
            counters |= {"loss_scale": scale.value, "skipped_steps": trainer.skipped_steps}
        return counters

    def _stop_if_asked(self) -> None:
        """A signal or a callback on one rank stops all of them at the same step."""
        number = self.interrupts.received
        if self.world.size > 1:
            numbers, stops = zip(*self.world.gather((number, self.trainer.should_stop)), strict=True)
            number, self.trainer.should_stop = max(numbers), any(stops)
        if number:
            self.trainer._watch.settle()
            raise exception_for(number)

    def _validation_due(self) -> bool:
        step = self.trainer.global_step
        on_schedule = self.val is not None and self.val_every is not None and step % self.val_every == 0
        return on_schedule and self.progress.validated_at < step

    def _end_epoch(self) -> None:
        trainer, history = self.trainer, self.trainer.history
        validate = self.val is not None and (self.val_every is None or self._validation_due())
        if history and history[-1]["step"] == trainer.global_step and not validate:
            row = history[-1]
        else:
            row = self._measure(validate)
            self._record(row, validate)
        trainer._gradients.schedules.after_epoch()
        trainer.epoch += 1
        self.progress.position = Position(starts=self.progress.position.starts)
        self._carry_on = False
        if validate:
            self._emit("on_validation_end", row)
        self._emit("on_epoch_end", row)
        self._stop_if_asked()

    def _validate(self) -> None:
        row = self._measure(validate=True)
        self._record(row, validated=True)
        self._emit("on_validation_end", row)

    def _measure(self, validate: bool) -> dict[str, float]:
        trainer = self.trainer
        trainer._watch.settle()
        row = self._counters(trainer.epoch + 1) | self.progress.averages.over_ranks(self.world).means(
            "train/"
        )
        if validate and self.val is not None:
            self.progress.between_steps = False  # a callback may swap the weights until validation ends
            self._emit("on_validation_start")
            row |= {f"val/{name}": value for name, value in trainer._evaluate(self.val).items()}
            self.progress.between_steps = True
        return row

    def _record(self, row: dict[str, float], validated: bool) -> None:
        self.trainer.history.append(row)
        self.progress.averages = Averages()
        if validated:
            self.progress.validated_at = self.trainer.global_step
            self.progress.val_generators = self.val.generator_states() if self.val else None
            for scheduler in self.trainer._gradients.schedules.plateaus:
                if "val/loss" not in row:
                    raise PrectrainError(
                        "ReduceLROnPlateau follows val/loss, but eval_step returned no 'loss'."
                    )
                scheduler.step(row["val/loss"])

    def _last_row(self) -> None:
        """End on a row with validation, leaving no trace by which a longer run would differ."""
        trainer, progress = self.trainer, self.progress
        trainer.should_stop = True
        has_row = bool(trainer.history) and trainer.history[-1]["step"] == trainer.global_step
        validate = self.val is not None and progress.validated_at < trainer.global_step
        if not trainer.global_step or progress.provisional or (has_row and not validate):
            return
        with preserved_randomness(trainer.device) if validate else nullcontext():
            row = self._measure(validate)
        if has_row:  # an epoch's end that val_every passed over
            trainer.history[-1] = row = row | trainer.history[-1]
            progress.validated_at = trainer.global_step
        else:
            trainer.history.append(row)
            progress.provisional = True
        if validate:
            self._emit("on_validation_end", row)

    def _emit(self, hook: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self.trainer, *args)
