"""The entry point: from arguments to an exit status."""

import argparse
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from hydra.errors import HydraException, OverrideParseException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from prectrain.base.errors import PrectrainError
from prectrain.cli.arguments import parse, quoted, tidy
from prectrain.cli.catalog import SECTIONS, Catalog
from prectrain.cli.config import TASK_NAMES, unknown_key
from prectrain.cli.execution import JobFailed, is_main, run_job
from prectrain.cli.flags import make_parser, run_hydra

_HELP = """\
usage: python -m prectrain recipe=NAME [key=value ...]     one run
       python -m prectrain -m recipe=NAME key=a,b ...      a sweep, which ends in a report
       python -m prectrain report FOLDER ...               that report again

recipes:
{recipes}

groups, chosen as precision=fp32 and adjusted as optimizer.lr=3e-4:
{groups}

keys: device, seed, epochs, max_steps, val_every, resume (a path, or auto), sweep.metric, and
      task ({tasks})

Your own recipes are found in ./recipes, in --config-dir FOLDER, or by their path.
--cfg job prints the settings without running, and --hydra-help lists Hydra's other flags."""


class SweepFolder(Callback):
    """Notes where a sweep writes. Hydra has no hook that still runs after a job has failed."""

    seen: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.seen.append(Path(config.hydra.sweep.dir).absolute())


def main(arguments: Sequence[str]) -> int:
    try:
        return _rebuild_report(arguments[1:]) if list(arguments[:1]) == ["report"] else _launch(arguments)
    except JobFailed:
        return 1
    except KeyboardInterrupt:
        print("prectrain: interrupted. To continue, run the same command with resume=auto.", file=sys.stderr)
        return 130
    except (PrectrainError, HydraException, OmegaConfBaseException) as error:
        print(f"prectrain: error: {_explain(error)}", file=sys.stderr)
        return 1


def _launch(arguments: Sequence[str]) -> int:
    flags = make_parser().parse_intermixed_args(arguments)
    catalog = Catalog([folder.expanduser() for folder in flags.config_dir])
    if flags.help:
        print(_help(catalog))
        return 0
    overrides = [tidy(each, catalog) for each in flags.overrides]
    parsed = [override for override in parse(overrides) if not override.is_delete()]
    only_prints = flags.cfg or flags.info or flags.hydra_help or flags.shell_completion
    has_model = any(override.key_or_group in ("recipe", "model", "model._target_") for override in parsed)
    if not (has_model or only_prints or flags.config_path):
        print(f"{_help(catalog)}\n\nprectrain: choose a recipe, as in recipe=lenet5_bf16.")
        return 2
    catalog.store_root(overrides, [each.key_or_group for each in parsed if not each.is_force_add()])
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    try:
        with ExitStack() as stack:
            if not is_main():  # Hydra makes its folder before a job can learn rank 0's
                scratch = quoted(stack.enter_context(tempfile.TemporaryDirectory()))
                overrides += [f"hydra.run.dir={scratch}", f"hydra.sweep.dir={scratch}"]
            run_hydra(flags, overrides, partial(run_job, swept=swept))
    finally:
        folders, SweepFolder.seen = SweepFolder.seen, []
        if is_main() and any(any(folder.rglob("summary.json")) for folder in folders):
            print("\n" + _report(folders))
    return 0


def _help(catalog: Catalog) -> str:
    groups = "\n".join(f"  {group:<20} {', '.join(sorted(catalog.files[group]))}" for group in SECTIONS)
    return _HELP.format(recipes=catalog.describe_recipes(), groups=groups, tasks=", ".join(TASK_NAMES))


def _rebuild_report(arguments: Sequence[str]) -> int:
    about = "Compare the runs in these folders, and write report.html into the first."
    parser = argparse.ArgumentParser("python -m prectrain report", description=about)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--metric", help="what to compare; by default sweep.metric, val/accuracy or the loss")
    parser.add_argument("--mode", choices=("min", "max"), help="whether lower or higher ranks first")
    known = parser.parse_args(arguments)
    print(_report(known.folders, known.metric, known.mode))
    return 0


def _report(folders: Sequence[Path], metric: str | None = None, mode: str | None = None) -> str:
    from prectrain.analysis.report import write_report  # a single run need not wait for matplotlib

    return write_report(folders, metric, mode)


def _explain(error: Exception) -> str:
    if isinstance(error, OverrideParseException):
        return f"Could not read the argument {error.override!r}: {error.message.splitlines()[0]}"
    if unknown := re.match(r"Could not override '(?!hydra)([\w.-]+)'\.\n", str(error)):
        return str(unknown_key(unknown[1]))
    parts = [str(error).partition("Config search path:")[0], str(error.__cause__ or "")]
    return "\n".join(part.strip() for part in parts if part.strip())
