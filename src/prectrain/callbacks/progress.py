"""Progress in the terminal: a bar where someone is watching, plain lines where the output is piped."""

import sys
import time
from collections.abc import Mapping
from typing import NoReturn

from tqdm import tqdm

from prectrain.run.callback import Callback
from prectrain.trainer import Trainer

BAR_SECONDS = 0.25
LINE_SECONDS = 30.0


def format_row(row: Mapping[str, float]) -> str:
    """Return a row of metrics as one line."""
    return "  ".join(f"{key} {value:{'.4g' if value % 1 else '.0f'}}" for key, value in row.items())


class Progress(Callback):
    """Prints a line per validation or epoch, with a bar in between.

    Where standard error is no terminal, a plain line every 30 seconds stands in for the bar.
    """

    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None
        self._shown_at = 0.0
        self._row: dict[str, float] = {}

    def on_fit_start(self, trainer: Trainer) -> None:
        self._shown_at = time.monotonic()

    def on_step_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if not trainer.is_main:
            return
        if self._bar is None:  # opened after the first step, so that its warnings do not cut through the bar
            watched = sys.stderr.isatty()
            step, total = trainer.global_step, trainer.total_steps
            self._bar = tqdm(initial=step, total=total, unit="step", leave=False, disable=not watched)
        self._bar.update(trainer.global_step - self._bar.n)
        # Reading the loss waits for the device, so it is read only when it will be shown.
        if time.monotonic() - self._shown_at >= (LINE_SECONDS if self._bar.disable else BAR_SECONDS):
            self._shown_at = time.monotonic()
            loss = format_row({key: float(logs[key]) for key in logs if key == "train/loss"})
            if self._bar.disable:
                print(f"step {trainer.global_step}/{trainer.total_steps or '?'}  {loss}", flush=True)
            else:
                self._bar.set_postfix_str(loss)

    def on_validation_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        if trainer.is_main and logs != self._row:  # an epoch that ends in a validation has one row for both
            self._row, self._shown_at = dict(logs), time.monotonic()
            tqdm.write(format_row(logs))
            sys.stdout.flush()

    def on_epoch_end(self, trainer: Trainer, logs: Mapping[str, float]) -> None:
        self.on_validation_end(trainer, logs)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self.on_fit_end(trainer)

    def on_fit_end(self, trainer: Trainer) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._row = None, {}
