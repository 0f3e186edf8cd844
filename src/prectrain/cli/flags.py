"""Hydra's flags, and what each makes it do.

`hydra.main` reads sys.argv, prints errors in its own words and exits, and its parser fails on Python 3.14.
So this starts Hydra with `initialize`, and calls it.
"""

import argparse
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def make_parser() -> argparse.ArgumentParser:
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


def run_hydra(flags: argparse.Namespace, overrides: list[str], job: Callable[[DictConfig], Any]) -> None:
    with _initialized(flags.config_path) as app:
        name = flags.config_name
        if flags.hydra_help:
            app.hydra_help(name, make_parser(), argparse.Namespace(overrides=[]))
        elif flags.cfg:
            app.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            app.show_info(flags.info, name, overrides)
        elif flags.shell_completion:
            app.shell_completion(name, overrides)
        elif flags.multirun or app.get_mode(name, overrides) == RunMode.MULTIRUN:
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
