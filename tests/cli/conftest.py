import gc
import json
import shlex
import shutil
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
import torch
import yaml

from prectrain.cli.main import main

TINY = """\
# A user's own recipe.
model: {_target_: mine.Net}
data: {_target_: mine.loaders}
loss: cross_entropy
epochs: 1
optimizer: {lr: 1e-2}
trainer:
  metrics: {accuracy: prectrain.models.accuracy}
"""


@dataclass
class Result:
    status: int
    output: str
    folder: Path

    @property
    def summary(self):
        assert self.status == 0, self.output
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def config(self):
        assert self.status == 0, self.output
        return yaml.safe_load((self.folder / "config.yaml").read_text())


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's working folder, with a module and a recipe of their own."""
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "tiny.yaml").write_text(TINY)
    shutil.copy(Path(__file__).with_name("mine.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("mine", None)


@pytest.fixture
def cli(project, capsys, monkeypatch):
    """Run a command in this process. Like Hydra's timestamps, each call's folder is new, but with no wait."""
    calls = count()

    def run(command):
        monkeypatch.setenv("CALL", str(call := next(calls)))
        folders = ["hydra.run.dir=out/${oc.env:CALL}", "hydra.sweep.dir=out/${oc.env:CALL}"]
        arguments = shlex.split(command)
        status = main(arguments if arguments[:1] == ["report"] else [*folders, *arguments])
        return Result(status, "".join(capsys.readouterr()), project / "out" / str(call))

    gc.freeze()  # or each job of a sweep would have the collector visit all that the test process has imported
    yield run
    gc.unfreeze()


@pytest.fixture
def no_curves(monkeypatch):
    """For a sweep whose report's figures, which take longer than its jobs, are not looked at."""
    monkeypatch.setattr("prectrain.analysis.report._curves", lambda comparison: "")


@pytest.fixture
def weights():
    return lambda folder: torch.load(folder / "checkpoints" / "last.pt")["model"]
