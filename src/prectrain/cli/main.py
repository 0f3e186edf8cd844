"""The entry point: from arguments to an exit status.

`hydra.main` reads sys.argv, prints errors in its own words and exits, and its parser fails on Python 3.14.
So this starts Hydra with `initialize`, and calls it.
"""

import argparse
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException, OverrideParseException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from prectrain.base.errors import PrectrainError
from prectrain.cli.arguments import parse, quoted, tidy
from prectrain.cli.catalog import SECTIONS, Catalog
from prectrain.cli.config import TASK_NAMES, resolved, unknown_key
from prectrain.cli.execution import JobFailed, is_main, run_job
from prectrain.cli.folders import checkpoint_at, training_run

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_HELP = """\
usage: python -m prectrain recipe=NAME [key=value ...]     one run
       python -m prectrain resume=RUN [task=NAME ...]      train on, or use the model of a run folder
       python -m prectrain -m recipe=NAME key=a,b ...      a sweep, which ends in a report
       python -m prectrain report FOLDER ...               that report again
       python -m prectrain task=doctor                     check this machine's fast paths

recipes:
{recipes}

groups, chosen as precision=fp32 and adjusted as optimizer.lr=3e-4:
{groups}

keys: device, seed, epochs, max_steps, val_every, resume (a run, a checkpoint or auto), sweep.metric, and
      task ({tasks})

Your own recipes are found in ./recipes, in --config-dir FOLDER, or by their path.
--cfg job prints the settings without running, and --hydra-help lists Hydra's other flags."""


class SweepFolder(Callback):
    """Notes where a sweep writes. Hydra has no hook that still runs after a job has failed."""

    seen: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **kwargs: object) -> None:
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
    flags = _parser().parse_intermixed_args(arguments)
    catalog = Catalog([folder.expanduser() for folder in flags.config_dir])
    if flags.help:
        print(_help(catalog))
        return 0
    overrides = [tidy(each, catalog) for each in flags.overrides]
    only_prints = flags.cfg or flags.info or flags.hydra_help or flags.shell_completion
    if not (flags.config_path or "recipe" in _by_key(overrides)):
        overrides = _with_run_configs(overrides, catalog, quiet=bool(only_prints))
    parsed = [override for override in parse(overrides) if not override.is_delete()]
    typed = _by_key(overrides)
    needs_no_model = only_prints or ("task" in typed and str(typed["task"].value()).lower() == "doctor")
    if not (typed.keys() & {"recipe", "model", "model._target_"} or needs_no_model or flags.config_path):
        if (named := typed.get("resume") or typed.get("checkpoint")) and named.value() != "auto":
            raise PrectrainError(
                f"No config.yaml of a training run lies with {named.input_line}, so the model is not known. "
                "Add recipe=NAME and the arguments that it was trained with."
            )
        print(f"{_help(catalog)}\n\nprectrain: choose a recipe, as in recipe=lenet5_bf16, or a run, as in resume=RUN.")
        return 2
    catalog.store_root(overrides, [each.key_or_group for each in parsed if not each.is_force_add()])
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    # Asking Hydra for its mode takes as long as composing the config, so do that only where it may have been set.
    may_sweep = catalog.sets_hydra or any(re.match("hydra(?!.(run|sweep).dir$)", key) for key in typed)
    try:
        with ExitStack() as stack:
            if not is_main():  # Hydra makes its folder before a job can learn rank 0's
                scratch = quoted(stack.enter_context(tempfile.TemporaryDirectory()))
                overrides += [f"hydra.run.dir={scratch}", f"hydra.sweep.dir={scratch}"]
            _run_hydra(flags, overrides, partial(run_job, swept=swept), may_sweep)
    finally:
        folders, SweepFolder.seen = SweepFolder.seen, []
        if is_main() and any(any(folder.rglob("summary.json")) for folder in folders):
            print("\n" + _report(folders))
    return 0


def _by_key(overrides: Sequence[str]) -> dict[str, Override]:
    return {override.key_or_group: override for override in parse(overrides) if not override.is_delete()}


def _with_run_configs(overrides: list[str], catalog: Catalog, quiet: bool) -> list[str]:
    """Replace `resume=RUN` by a recipe that holds the run's config, and a sweep over runs by one over those."""
    typed = _by_key(overrides)
    named = typed.get("resume") or typed.get("checkpoint")
    if named is None or {"resume", "checkpoint"} <= typed.keys():
        return overrides
    recipes = []
    for value in named.sweep_iterator() if named.is_sweep_override() else [named.value()]:
        text = value.text if isinstance(value, QuotedString) else str(value)
        if value is None or isinstance(value, bool) or text.lower() == "auto":
            return overrides
        path = Path(resolved(text)).expanduser()
        if not (run := training_run(path)):
            checkpoint_at(path, to_train=False)  # which explains a path that leads to none
            return overrides
        if is_main():  # a config names code to run, so the user is told of it first
            shown = run.file if text == resolved(text) else f"{run.file.name} of the run at {text}"
            print(f"{'config':<11}{shown}", file=sys.stderr if quiet else sys.stdout, flush=True)
        recipes.append(catalog.add_run(run.summary.get("recipe") or "run", run.recipe() | {"resume": text}))
    return [f"recipe={','.join(recipes)}", *(each for each in overrides if each != named.input_line)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m prectrain", add_help=False, usage="%(prog)s [key=value ...]")
    add, add_command = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("overrides", nargs="*", help="key=value arguments")
    add("--help", "-h", action="store_true", help="list the recipes, groups and keys")
    add("--hydra-help", action="store_true", help="list these flags")
    add("--version", action="version", version=f"Hydra {hydra.__version__}", help="show Hydra's version")
    add_command("--run", "-r", action="store_true", help="run one job (the default)")
    add_command("--multirun", "-m", action="store_true", help="run a sweep")
    add_command("--cfg", "-c", choices=("job", "hydra", "all"), help="print the job's, hydra's or all settings")
    add_command("--info", "-i", nargs="?", const="all", choices=_INFO, help=f"print one of {', '.join(_INFO)}")
    add_command("--shell-completion", "-sc", action="store_true", help="install or query shell completion")
    add("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    add("--package", "-p", help="with --cfg, the section to print")
    add("--config-dir", "-cd", action="append", type=Path, default=[], help="a folder of recipes and options")
    add("--config-path", "-cp", type=Path, help="a folder with another root config")
    add("--config-name", "-cn", default="config", help="the name of the root config")
    return parser


def _run_hydra(
    flags: argparse.Namespace, overrides: list[str], job: Callable[[DictConfig], object], may_sweep: bool
) -> None:
    with _initialized(flags.config_path) as app:
        name = flags.config_name
        if flags.hydra_help:
            app.hydra_help(name, _parser(), argparse.Namespace(overrides=[]))
        elif flags.cfg:
            app.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            app.show_info(flags.info, name, overrides)
        elif flags.shell_completion:
            app.shell_completion(name, overrides)
        elif flags.multirun or ((may_sweep or flags.config_path) and app.get_mode(name, overrides) == RunMode.MULTIRUN):
            app.multirun(name, job, [*overrides, "hydra.mode=MULTIRUN"])
        else:
            app.run(name, job, overrides)


@contextmanager
def _initialized(folder: Path | None) -> Iterator[Any]:
    """Yield Hydra. It takes over the root logger, which a calling program gets back afterwards."""
    handlers, level = logging.root.handlers, logging.root.level
    logging.root.handlers = []
    try:
        with (
            hydra.initialize_config_dir(str(folder.expanduser().absolute()), "prectrain", "1.3")
            if folder
            else hydra.initialize(None, "prectrain", version_base="1.3")
        ):
            yield GlobalHydra.instance().hydra
    finally:
        logging.root.handlers = handlers
        logging.root.setLevel(level)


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
