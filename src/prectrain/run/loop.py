"""The schedule of `fit`: steps, epochs, validations and the rows of the history."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

from prectrain.base.errors import PrectrainError, warn, whole_number
from prectrain.base.randomness import preserved_randomness
from prectrain.run import snapshot
from prectrain.run.accumulation import Accumulation
from prectrain.run.averages import Averages
from prectrain.run.evaluation import Validation, named_sets
from prectrain.run.hooks import Hooks, RolledBack
from prectrain.run.loader import Position, ResumableLoader
from prectrain.run.signals import Interrupts
from prectrain.run.state import RunState, Steps
from prectrain.run.stepper import Stepper
from prectrain.step.convert import train_mode
from prectrain.step.engine import Engine


@dataclass
class RunLength:
    epochs: int | None
    max_steps: int | None
    val_every: int | None

    def __post_init__(self) -> None:
        for key, least in (("epochs", 0), ("max_steps", 0), ("val_every", 1)):
            if getattr(self, key) is not None:
                setattr(self, key, whole_number(key, getattr(self, key), least))


class Loop:
    """One call of `fit`."""

    def __init__(self, trainer: Steps, engine: Engine, state: RunState, limits: RunLength) -> None:
        self.trainer, self.engine, self.state, self.limits = trainer, engine, state, limits
        self.interrupts = Interrupts()
        self.hooks = Hooks(trainer, state, self.interrupts, engine.world)
        self.stepper = Stepper(trainer, engine, state, self.hooks)

    def run(self, train: Iterable[object], val: object, resume: object) -> None:
        engine, state, hooks = self.engine, self.state, self.hooks
        self._prepare(train, val, resume)
        with engine.session(), self.interrupts:
            try:
                with self.stepper.training(), engine.world.together("training"):  # so that all ranks hear of an error
                    self._start()
                    self._train_to_the_end()
            except BaseException as error:
                if isinstance(error, Exception) and hooks.failed_on_any_rank():
                    vars(error)["resumable"] = True
                hooks.report(error)
                raise
            finally:
                self.loader.close()
            hooks.finish("on_fit_end")
            number = engine.world.max(self.interrupts.number)
            self.interrupts.number = self.interrupts.number or number
            state.ended_on = (state.global_step, engine.weights.checksums()) if self.trainer.callbacks else None
        if self.interrupts.number:  # it came during the closing save
            stop = self.interrupts.exception(self.interrupts.number)
            hooks.report(stop, savers_only=True)
            raise stop

    # Before the first step, and again after a rollback.

    def _prepare(self, train: Iterable[object], val: object, resume: object) -> None:
        engine, state = self.engine, self.state
        sets = {} if val is None else named_sets(val)
        given = {"val": list(sets) or "missing", "resume": "given" if resume else "missing", **vars(self.limits)}
        engine.world.agree("the arguments of fit", given | {"the step to start from": state.global_step})
        engine.synchronize()
        resumed = resume is not None and snapshot.resume_from(self.trainer, resume, engine)
        if resume is not None and not resumed and not state.global_step:
            self.hooks.notify("on_run_changed", "restart")
        last_step, checksums = state.ended_on or (None, [])
        if last_step == state.global_step and engine.weights.changed_since(checksums):
            self.hooks.notify("on_run_changed", "weights")
        if not state.global_step:
            engine.weights.note_frozen(engine.weights.params)
            state.running_values.remember_initial(engine)
        engine.weights.swap_back()
        state.restore_randomness(engine.device)
        if self.limits.epochs is None and self.limits.max_steps is None:
            self.limits = replace(self.limits, epochs=state.epoch + 1)
        self.loader = ResumableLoader(train, engine.world, engine.settings.rank_data["train"])
        self.loader.follow(state.loader, state.position, resumed)
        state.loader = self.loader
        self.accumulation = Accumulation(self.trainer, engine, self.loader, state, self.interrupts)
        self.validation = Validation(sets, engine, state.metrics, self.hooks, resumed) if sets else None
        self.length = self.loader.length()
        self._plan_length()
        if engine.schedules.plateaus and not sets:
            raise PrectrainError("ReduceLROnPlateau follows val/loss, but fit was given no validation data.")
        state.should_stop = False

    def _plan_length(self) -> None:
        epochs, accumulate = self.limits.epochs, self.engine.settings.accumulate
        per_epoch = -(-self.length // accumulate) if self.length else None
        totals = [self.limits.max_steps, epochs * per_epoch if per_epoch and epochs is not None else None]
        total = self.state.total_steps = min((each for each in totals if each is not None), default=None)
        self.engine.schedules.start(total, -(-total // per_epoch) if total and per_epoch else epochs)

    def _start(self) -> None:
        loads = self.state.loads
        self.hooks.notify("on_fit_start")
        if self.state.loads != loads:
            self._go_on_from_checkpoint()
        train_mode(self.trainer.model, self.engine.settings.frozen.values())
        if self.validation:
            self.validation.restore()
            if not self.state.global_step:
                self.validation.sanity_check()
        if not self._goes_on() and self.state.global_step:
            reached = "a callback has stopped it" if self.state.should_stop else "epochs and max_steps are totals"
            warn(
                f"fit has nothing left to train: the run is at step {self.state.global_step}, after "
                f"{self.state.epoch} epochs, and {reached}."
            )

    def _go_on_from_checkpoint(self) -> None:
        state = self.state
        self.engine.weights.swap_back()
        state.restore_randomness(self.engine.device)
        state.loader, state.should_stop = self.loader, False
        self.loader.continues = True
        self._plan_length()
        self.hooks.notify("on_run_changed", "rollback")

    # Epochs and steps.

    def _train_to_the_end(self) -> None:
        while True:
            try:
                while self._goes_on() and self._epoch():
                    self._end_epoch()
                self.stepper.finish()
                self._last_row()
                self._stop_if_asked()
                return
            except RolledBack:
                self._go_on_from_checkpoint()
                self.loader.in_place = isinstance(self.loader.source, Iterator)
                if self.loader.in_place:
                    warn("a generator cannot be rewound, so after the rollback its batches go on from where they are.")
                if self.validation:
                    self.validation.restore()

    def _goes_on(self) -> bool:
        state, epochs = self.state, self.limits.epochs
        ends_epoch = (state.position.exhausted or state.position.taken == self.length) and not state.provisional
        return (not self._done() or (ends_epoch and not state.should_stop)) and (epochs is None or state.epoch < epochs)

    def _done(self) -> bool:
        max_steps = self.limits.max_steps
        return self.state.should_stop or (max_steps is not None and self.state.global_step >= max_steps)

    def _epoch(self) -> bool:
        """Train until the data ends, and return True, or until the run does."""
        self._stop_if_asked()
        if not self._goes_on():
            return False
        with self.engine.mover.pinning_ahead(self.loader.sharded):
            self._open()
        position, limits, interrupts = self.state.position, self.limits, self.interrupts
        while True:
            if position.taken == self.length and position.taken and not position.exhausted:
                # A run that stops at the end of the data ends its epoch first. A length only estimates that end.
                position.exhausted = not self.accumulation.peek()
            if position.taken and not position.exhausted:
                if limits.val_every and self._validation_due():
                    self._end_validation(self._add_row(validate=True))
                if interrupts.number or self.engine.world.size > 1:
                    self._stop_if_asked()
                if self._done():
                    return False
            micro_batches = self.accumulation.fetch(self.engine.settings.accumulate)
            if micro_batches is None:
                return True
            if micro_batches:
                self.stepper.step(micro_batches)

    def _open(self) -> None:
        state, device = self.state, self.engine.device
        if not self.accumulation.open(device):
            warn(
                f"the run had stopped inside epoch {state.epoch + 1} of other data, so this data starts from its "
                "beginning."
            )
            state.position, state.averages, state.provisional = Position(), Averages(), False
            self.accumulation.open(device)
        if state.provisional:
            state.history.pop()
            state.provisional = False

    def _stop_if_asked(self) -> None:
        """A signal or a callback on one rank stops all of them at the same step."""
        number: float = self.interrupts.number
        if self.engine.world.size > 1:
            numbers, stops = zip(*self.engine.world.exchange([number, bool(self.state.should_stop)]), strict=True)
            number, self.state.should_stop = max(numbers), any(stops)
        if number:
            self.engine.synchronize()
            raise self.interrupts.exception(int(number))

    # Rows of the history.

    def _validation_due(self) -> bool:
        step, every = self.state.global_step, self.limits.val_every
        return every is not None and step % every == 0 and self.state.validated_at < step

    def _measure(self, validate: bool) -> dict[str, float]:
        self.engine.synchronize()
        if validate and self.validation:
            self.engine.optimizer_modes.eval(exact=False)
        row = self.stepper.counters() | self.state.averages.over_ranks(self.engine.world).means("train/")
        return row | self.validation.measure() if validate and self.validation else row

    def _add_row(self, validate: bool) -> dict[str, float]:
        state, row = self.state, self._measure(validate)
        state.history.append(row)
        state.averages = Averages()
        if validate and self.validation:
            state.validated_at, state.val_generators = state.global_step, self.validation.generator_states()
            self.engine.schedules.after_validation(row)
        return row

    def _end_validation(self, row: dict[str, float]) -> None:
        """Call `on_validation_end` with the scored weights in the model, and then go back to training's."""
        try:
            if self.validation:
                self.hooks.finish("on_validation_end", row)
        finally:
            self.engine.weights.swap_back()

    def _end_epoch(self) -> None:
        state = self.state
        validate = self.validation is not None and (self.limits.val_every is None or self._validation_due())
        row = state.history[-1] if state.has_row and not validate else self._add_row(validate)
        self.engine.schedules.after_epoch()
        state.epoch += 1
        state.position = Position()
        try:
            if validate:
                self._end_validation(row)
        except Exception:
            if self.hooks.failed_on_any_rank():  # the epoch has ended all the same
                self.hooks.finish("on_epoch_end", row)
            raise
        self.hooks.finish("on_epoch_end", row)
        self.hooks.refresh()

    def _last_row(self) -> None:
        """End on a row with validation, leaving no trace by which a longer run would differ."""
        state = self.state
        self._stop_if_asked()
        state.should_stop = True
        validate = self.validation is not None and state.validated_at < state.global_step
        if not state.global_step or state.provisional or (state.has_row and not validate):
            return
        with preserved_randomness(self.engine.device) if validate else nullcontext():
            row = self._measure(validate)
        if state.has_row:  # an epoch's end that val_every passed over
            state.history[-1] = row = row | state.history[-1]
            state.validated_at = state.global_step
        else:
            state.history.append(row)
            state.provisional = True
        if validate:
            self._end_validation(row)
