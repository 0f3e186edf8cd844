"""The YAML files that a run can choose from, ours and the user's, read in one way and handed to Hydra.

Hydra's own reader cannot serve `recipes/` as the group `recipe`, skips `.yml`, and misreads a BOM.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.precision.policy import canonical_name

_PACKAGE = Path(__file__).resolve().parents[1]
ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1]  # a wheel, or a checkout
SECTIONS = ("precision", "model", "data", "loss", "optimizer", "scheduler", "trainer", "callbacks")
_SUFFIXES = (".yaml", ".yml")


class Catalog:
    """Files by group and name. One found later hides an earlier one of the same name."""

    def __init__(self, user_folders: Sequence[Path]) -> None:
        self.files: dict[str, dict[str, Path]] = defaultdict(dict)
        self._add_groups(ROOT / "configs")
        for folder in (ROOT / "recipes", Path("recipes")):
            self._add("recipe", folder)
        for folder in user_folders:
            if not folder.is_dir():
                raise PrectrainError(f"--config-dir names {folder}, which is no folder.")
            self._add("recipe", folder)
            self._add_groups(folder)
        self._reading: list[Path] = []

    def _add_groups(self, root: Path) -> None:
        for folder in sorted([*root.glob("*/"), *root.glob("hydra/*/")]):
            group = folder.relative_to(root).as_posix()
            if group != "hydra":
                self._add("recipe" if group == "recipes" else group, folder)

    def _add(self, group: str, folder: Path) -> None:
        for file in sorted(folder.glob("[!.]*")):
            if file.suffix.lower() in _SUFFIXES:
                self.files[group][file.stem] = file

    def choose(self, group: str, word: object, base: Path = Path()) -> str:
        """Return Hydra's name for the option that `word` spells or is the path of, once it has read well."""
        options, path = self.files[group], base / Path(str(word)).expanduser()
        name = path.stem if path.suffix.lower() in _SUFFIXES else str(word)
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
            while not options.setdefault(name, path).samefile(path):
                name += "_"
        elif path.suffix.lower() in _SUFFIXES and ("/" in str(word) or name not in options):
            raise PrectrainError(f"There is no file {path} to take {group} from.")
        elif name not in options:
            name = _respell(group, name, sorted(options))
        self._store(group, name)
        return name

    def store_all(self, chosen: Sequence[str]) -> None:
        """Hand Hydra every sound file, and the root config. `chosen` are the command line's groups."""
        for group, options in list(self.files.items()):
            for name in list(options):
                with suppress(PrectrainError):  # a broken file troubles only the run that chooses it
                    self._store(group, name)
        root = read_yaml(ROOT / "configs" / "config.yaml")
        # Hydra lets a recipe's body beat a group named on the command line, so apply those once more.
        root["defaults"] += [f"{group}/${{{group}}}" for group in SECTIONS if group in chosen]
        ConfigStore.instance().store("config", root)

    def _store(self, group: str, name: str) -> None:
        file = self.files[group][name]
        if file in self._reading:
            raise PrectrainError("It extends itself. To extend a bundled recipe, give yours another name.")
        self._reading.append(file)
        try:
            node = read_yaml(file)
            header = re.match(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)", _read_text(file))
            if group == "recipe":
                node["defaults"] = self._recipe_defaults(node, file.parent)
            elif group == "precision" and "layers" in node:
                node["defaults"] = [*node.get("defaults", []), _eraser("precision.layers"), "_self_"]
            package = "_global_" if group == "recipe" else header and header[1]
            ConfigStore.instance().store(name, node, group, package)
        except PrectrainError as error:
            raise PrectrainError(f"{file}: {error}") from None
        finally:
            self._reading.pop()

    def _recipe_defaults(self, recipe: dict[str, Any], base: Path) -> list[object]:
        """Return the recipe's defaults list, with choices made in its body (`optimizer: sgd`) moved there."""
        entries: list[object] = []
        choices: dict[str, object] = {}
        listed = recipe.get("defaults") or []
        if not isinstance(listed, list):
            raise PrectrainError(
                f"defaults must be a list, as in 'defaults: [lenet5_bf16]', but is {listed!r}."
            )
        for entry in listed:
            is_pair = isinstance(entry, dict) and len(entry) == 1
            key, word = next(iter(entry.items())) if is_pair else ("recipe", entry)
            group = str(key).removeprefix("override ").strip("/ ")
            if entry == "_self_":
                entries.append(entry)
            elif group == "recipe":
                parent = str(word).removeprefix("/").removeprefix("recipe/")
                is_file = (base / str(word)).is_file()
                entries.append("/recipe/" + self.choose("recipe", word if is_file else parent, base))
            elif group in SECTIONS:
                choices[f"override /{group}"] = self.choose(group, word, base)
            elif group not in self.files and not re.match(r"hydra/|optional |.*@", group):
                raise PrectrainError(f"Unknown group {group!r} in defaults.{did_you_mean(group, SECTIONS)}")
            elif str(key).startswith("override "):  # Hydra wants these last
                choices[key] = word
            else:
                entries.append(entry)
        erasers = []
        for group in SECTIONS:
            body = recipe.get(group)
            if isinstance(body, str | int):
                choices[f"override /{group}"] = self.choose(group, recipe.pop(group), base)
            elif isinstance(body, dict) and group == "precision" and "name" in body:
                choices["override /precision"] = self.choose(group, body.pop("name"), base)
            elif isinstance(body, dict) and "_target_" in body and group != "trainer":
                erasers.append(_eraser(group))  # the inherited arguments were meant for another target
        at = entries.index("_self_") if "_self_" in entries else len(entries)
        entries[at : at + 1] = [*erasers, "_self_"]
        return [*entries, *({key: word} for key, word in choices.items())]

    def describe_recipes(self) -> str:
        """Return a line for each recipe, with the comment that its file begins with."""
        lines = []
        for name, file in sorted(self.files["recipe"].items()):
            try:
                self._store("recipe", name)
                comment = re.match(r"(?:#\s*@package.*\n)?(?:#(.*))?", _read_text(file))
                lines.append(f"  {name:<20} {((comment and comment[1]) or '').strip()}".rstrip())
            except PrectrainError:
                lines.append(f"  {name:<20} (broken; run it to see why)")
        return "\n".join(lines)


def _respell(group: str, word: str, options: Sequence[str]) -> str:
    for option in options:
        if option.lower().replace("-", "_") == word.lower().replace("-", "_"):
            return option
    if group == "precision":
        return canonical_name(word)
    raise PrectrainError(
        f"Unknown {group} {word!r}.{did_you_mean(word, options)} Choose from {', '.join(options)}."
    )


def _eraser(key: str) -> str:
    """Return a defaults entry that sets `key` to null, so that the next file replaces it whole."""
    name = "_erase_" + key.replace(".", "_")
    ConfigStore.instance().store(name, OmegaConf.from_dotlist([f"{key}=null"]), package="_global_")
    return "/" + name


def _read_text(file: Path) -> str:
    raw = file.read_bytes()
    encoding = "utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return raw.decode(encoding).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        node = OmegaConf.to_container(OmegaConf.create(_read_text(file)))
    except UnicodeDecodeError as error:
        raise PrectrainError(f"Byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PrectrainError(
            f"Not valid YAML{line}: {error.problem}. Indent with spaces, and quote what begins with *."
        ) from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise PrectrainError(f"Not readable as settings. {str(error).partition(chr(10))[0]}") from None
    if not isinstance(node, dict):
        raise PrectrainError("It holds a list, but should hold settings such as 'epochs: 3'.")
    return {str(key): value for key, value in node.items()}
