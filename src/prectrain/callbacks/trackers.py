"""Loggers for experiment trackers: Weights & Biases and MLflow."""

import inspect
import os
import re
import time
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from prectrain.base.errors import PrectrainError, did_you_mean, warn
from prectrain.base.extras import import_extra
from prectrain.base.types import StateDict
from prectrain.callbacks.logger import Logger
from prectrain.trainer import Trainer

_RETRY_SECONDS = 300


class Tracker(Logger):
    """A logger whose run has an id. Checkpoints keep it, so that resuming continues the same run.

    Attributes:
        config: settings to record with the run, besides the policy's name.
        run_id: the tracker's id for the run, on rank 0 once `fit` has started.
    """

    failures = (Exception,)  # each library passes on the errors of its own HTTP client and database driver

    def __init__(self, every: int, destination: object, config: Mapping[str, object] | None) -> None:
        super().__init__(every, destination)
        self.config = dict(config or {})
        self.run_id: str | None = None
        self._error: BaseException | None = None

    def on_fit_start(self, trainer: Trainer) -> None:
        self._error = None
        super().on_fit_start(trainer)

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self._error = error
        super().on_exception(trainer, error)

    def state_dict(self) -> StateDict:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.run_id = state["run_id"]

    def _settings(self, trainer: Trainer) -> dict[str, object]:
        return {"precision": trainer.policy.name, **self.config}

    @staticmethod
    def _named(event: str, values: Mapping[str, float]) -> dict[str, float]:
        """A step's values go under step/, apart from the history's means of the same names."""
        named = {key: value for key, value in values.items() if key != "step"}
        if event == "step":
            return {f"step/{key.removeprefix('train/')}": value for key, value in named.items()}
        return named


class WeightsAndBiases(Tracker):
    """Logs every history row, and a step's values every `every` steps, against the axis "step".

    `options` go to `wandb.init`: `name`, `entity`, `tags`, `mode="offline"` and so on. The service's own `_step`
    counts two positions for each step.
    """

    def __init__(
        self,
        project: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        every: int = 50,
        config: Mapping[str, object] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(every, "Weights & Biases", config)
        known = inspect.signature(import_extra("wandb", "wandb").init).parameters
        if unknown := min(options.keys() - known.keys(), default=None):
            raise PrectrainError(f"wandb.init takes no {unknown!r}.{did_you_mean(unknown, known)}")
        self._options = {"project": project, "dir": folder and os.path.expanduser(folder), **options}
        self._run: Any = None
        self._next = 0

    def _open(self, trainer: Trainer, resumed: bool) -> None:
        again = {"id": self.run_id, "resume": "allow"} if resumed and self.run_id else {}
        options = {"reinit": "create_new", **self._options, **again}  # leaves a run of the user's own alone
        self._run = import_extra("wandb", "wandb").init(config=self._settings(trainer), **options)
        self._run.define_metric("*", step_metric="step")
        self.run_id, self._next = self._run.id, self._run.step

    def _write(self, event: str, values: dict[str, float], step: int) -> None:
        # The service takes one row at each position, in rising order, and a step may have two rows.
        position = 2 * step + (event == "history")
        if position >= self._next:  # or an interrupted run has logged it already
            self._run.log({**self._named(event, values), "step": step}, step=position, commit=True)

    def _close(self) -> None:
        run, self._run = self._run, None
        run.finish(exit_code=0 if self._error is None else 1)


class MLflow(Tracker):
    """Logs every history row, and a step's values every `every` steps.

    Rows that could not be sent are kept, and sent again after five minutes and at the end.

    Args:
        experiment: made if it does not exist. By default MLFLOW_EXPERIMENT_NAME, or else "Default".
        tracking_uri: a server, or a local store such as sqlite:///mlflow.db. By default MLflow's own setting.
        name: the run's name.
    """

    def __init__(
        self,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        every: int = 50,
        config: Mapping[str, object] | None = None,
        name: str | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> None:
        import_extra("mlflow", "mlflow")
        super().__init__(every, "its tracking store", config)  # not the URI, which may hold a password
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        self.tracking_uri, self.name, self.tags = tracking_uri, name, dict(tags or {})
        self._client: Any = None
        self._logged: set[tuple[str, int, float]] = set()  # by an interrupted run, after its checkpoint
        self._unsent: list[Any] = []
        self._retry_at = 0.0

    def _open(self, trainer: Trainer, resumed: bool) -> None:
        mlflow = import_extra("mlflow", "mlflow")
        client = self._client = mlflow.MlflowClient(self.tracking_uri)
        run = (self._earlier_run(mlflow) if resumed and self.run_id else None) or client.create_run(
            self._experiment_id(mlflow), tags=self.tags, run_name=self.name
        )
        self.run_id, self._unsent, self._retry_at = run.info.run_id, [], 0.0
        self._logged = {
            (key, metric.step, metric.value)
            for key in run.data.metrics
            for metric in client.get_metric_history(self.run_id, key)
            if metric.step >= trainer.global_step
        }
        settings = {_allowed(key): str(value) for key, value in self._settings(trainer).items()}
        new = settings.keys() - run.data.params.keys()  # MLflow refuses to change a parameter
        client.log_batch(self.run_id, params=[mlflow.entities.Param(key, settings[key]) for key in new])

    def _earlier_run(self, mlflow: ModuleType) -> Any:
        try:
            self._client.update_run(self.run_id, status="RUNNING")
        except mlflow.MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):  # or deleted
                raise
            warn(f"MLflow has no run {self.run_id} to continue, so this one is logged as a new run.")
            return None
        return self._client.get_run(self.run_id)

    def _experiment_id(self, mlflow: ModuleType) -> str:
        if not self._client.get_experiment_by_name(self.experiment):
            try:
                self._client.create_experiment(self.experiment)
            except mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another job of the sweep made it first
                    raise
        return self._client.get_experiment_by_name(self.experiment).experiment_id

    def _write(self, event: str, values: dict[str, float], step: int) -> None:
        metric, now = import_extra("mlflow", "mlflow").entities.Metric, int(1000 * time.time())
        self._unsent += [
            metric(_allowed(key), value, now, step)
            for key, value in self._named(event, values).items()
            if (_allowed(key), step, value) not in self._logged
        ]
        if time.monotonic() >= self._retry_at:
            self._send()

    def _send(self) -> None:
        try:
            self._client.log_batch(self.run_id, self._unsent)
        except Exception:
            # The client retries for minutes, which training should not wait through at every row.
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            raise
        self._unsent = []

    def _close(self) -> None:
        self._send()
        failure = "FAILED" if isinstance(self._error, Exception) else "KILLED"
        self._client.set_terminated(self.run_id, "FINISHED" if self._error is None else failure)


def _allowed(name: str) -> str:
    """MLflow refuses most punctuation in a name, such as the * of a parameter group's pattern."""
    return re.sub(r"[^\w./ -]", "_", name)
