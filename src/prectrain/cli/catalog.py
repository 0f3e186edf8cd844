"""The YAML files that a run can choose from, ours and the user's, read in one way and handed to Hydra.

Hydra's own reader cannot serve `recipes/` as the group `recipe`, skips `.yml`, and misreads a BOM.
A file is opened only once something names it, so the others cannot slow or break a run.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml.reader import Reader, ReaderError

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.precision.policy import PrecisionPolicy, canonical_name

_PACKAGE = Path(__file__).resolve().parents[1]
ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1]  # a wheel, or a checkout
SECTIONS = ("precision", "model", "data", "loss", "optimizer", "scheduler", "trainer", "callbacks")
RESUMED = "+resumed"  # in the name of a recipe that is a run folder's config
_SUFFIXES = (".yaml", ".yml")
_MOST_BYTES = 500_000
_MOST_NODES = 20_000  # keys and values, with each alias written out
_MOST_LEVELS = 30


class Catalog:
    """Files by group and name. One found later hides an earlier one of the same name.

    Attributes:
        sets_hydra: whether a file that was chosen has settings for Hydra itself.
    """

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
        self.sets_hydra = False
        self._reading: list[Path] = []
        self._stored: set[tuple[str, str]] = set()

    def _add_groups(self, root: Path) -> None:
        for folder in sorted([*root.glob("*/"), *root.glob("hydra/*/")]):
            group = folder.relative_to(root).as_posix()
            if group != "hydra":
                self._add("recipe" if group == "recipes" else group, folder)

    def _add(self, group: str, folder: Path) -> None:
        for file in sorted(folder.glob("[!.]*")):
            if file.suffix.lower() in _SUFFIXES and file.is_file():
                self.files[group][file.stem] = file

    def choose(self, group: str, word: object, base: Path = Path()) -> str:
        """Return Hydra's name for the option that `word` spells or is the path of, once it has read well."""
        options, path = self.files[group], base / Path(str(word)).expanduser()
        name = path.stem if path.suffix.lower() in _SUFFIXES else str(word)
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
            while not options.setdefault(name, path).samefile(path):
                name += "_"
        elif path.suffix.lower() in _SUFFIXES and (re.search(r"[/\\]", str(word)) or name not in options):
            raise PrectrainError(f"There is no file {path} to take {group} from.")
        elif name not in options:
            name = _respell(group, name, sorted(options))
        self._store(group, name)
        return name

    def combine(self, group: str, words: Sequence[object], base: Path = Path()) -> str:
        """Return the name of an option that is all of `words` together, as in callbacks=[ema,wandb]."""
        names = list(dict.fromkeys(self.choose(group, word, base) for word in words or ["none"]))
        if len(names) > 1:
            ConfigStore.instance().store("+".join(names), {"defaults": names}, group)
        return "+".join(names)

    def add_run(self, name: str, settings: dict[str, Any]) -> str:
        """Offer a run's whole settings as a recipe, which inherits nothing inside a section. Return its name."""
        name = re.sub(r"\W", "_", name, flags=re.ASCII) + f"{RESUMED}{len(self._stored)}"
        defaults = [*map(_eraser, SECTIONS), "_self_"]
        ConfigStore.instance().store(name, settings | {"defaults": defaults}, "recipe", "_global_")
        self._stored.add(("recipe", name))
        return name

    def store_root(self, overrides: Sequence[str], chosen: Sequence[str]) -> None:
        """Hand Hydra the root config and what `overrides` name. `chosen` are the command line's groups."""
        root = read_yaml(ROOT / "configs" / "config.yaml").settings
        root["precision"] = PrecisionPolicy().to_dict()
        typed = [override.lstrip("+").removeprefix("hydra.sweeper.params.").partition("=") for override in overrides]
        for group, value in [*_references(root, ""), *((key, value) for key, _, value in typed)]:
            self._offer(group, value)
        # Hydra lets a recipe's body beat a group named on the command line, so apply those once more.
        root["defaults"] += [f"{group}/${{{group}}}" for group in SECTIONS if group in chosen]
        ConfigStore.instance().store("config", root)

    def _offer(self, key: str, value: str) -> None:
        """Store the options that Hydra may look for when `key` is set to `value`, a name or a sweep."""
        group = key.lstrip("+").partition("@")[0].strip("/")
        words, is_wildcard = set(re.split(r"""[\s,()\[\]'"]+""", value)), "glob(" in value or "${" in value
        for name, file in list(self.files.get(group, {}).items()):
            if (is_wildcard or {name, file.name} & words) and file not in self._reading:
                try:
                    self._store(group, name)
                except PrectrainError:
                    if not is_wildcard:  # which skips the broken files
                        raise

    def _store(self, group: str, name: str) -> None:
        if (group, name) in self._stored:
            return
        file = self.files[group][name]
        if file in self._reading:
            raise PrectrainError("It extends itself. To extend a bundled recipe, give yours another name.")
        self._reading.append(file)
        try:
            content = read_yaml(file)
            node = content.settings
            if group == "recipe":
                node["defaults"] = self._recipe_defaults(node, file.parent)
            elif group == "precision" and not node.keys() & {"name", "defaults"}:
                raise PrectrainError("A policy needs its name, as in 'name: bf16-amp'.")
            elif group == "precision" and "layers" in node:
                node["defaults"] = [*node.get("defaults", []), _eraser("precision.layers"), "_self_"]
            self.sets_hydra |= "hydra" in (*node, group.partition("/")[0], content.package)
            package = "_global_" if group == "recipe" else content.package
            ConfigStore.instance().store(name, node, group, package)
            self._stored.add((group, name))
            for key, value in _references(node, group):
                self._offer(key, value)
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
            raise PrectrainError(f"defaults must be a list, as in 'defaults: [lenet5_bf16]', but is {listed!r}.")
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
            elif group == "callbacks" and isinstance(word, list):
                choices["override /callbacks"] = self.combine(group, word, base)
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
            elif isinstance(body, list) and group == "callbacks":
                choices["override /callbacks"] = self.combine(group, recipe.pop(group), base)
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
                lines.append(f"  {name:<20} {read_yaml(file).comment}".rstrip())
            except PrectrainError:
                lines.append(f"  {name:<20} (broken; run it to see why)")
        return "\n".join(lines)


def _respell(group: str, word: str, options: Sequence[str]) -> str:
    for option in options:
        if option.lower().replace("-", "_") == word.lower().replace("-", "_"):
            return option
    if group == "precision":
        return canonical_name(word)
    raise PrectrainError(f"Unknown {group} {word!r}.{did_you_mean(word, options)} Choose from {', '.join(options)}.")


def _eraser(key: str) -> str:
    """Return a defaults entry that sets `key` to null, so that the next file replaces it whole."""
    name = "_erase_" + key.replace(".", "_")
    ConfigStore.instance().store(name, OmegaConf.from_dotlist([f"{key}=null"]), package="_global_")
    return "/" + name


def _references(node: dict[str, Any], own_group: str) -> Iterator[tuple[str, str]]:
    """Yield each group and value by which a file can name others: its defaults, and a sweep that it sets up."""
    defaults, params = node.get("defaults"), node
    for entry in defaults if isinstance(defaults, list) else ():
        pairs = entry.items() if isinstance(entry, dict) else [str(entry).partition("@")[0].rpartition("/")[::2]]
        for key, value in pairs:
            group = str(key).rpartition(" ")[2]  # after "override" or "optional"
            yield from ((group, str(value)), (f"{own_group}/{group}", str(value)))
    for key in ("hydra", "sweeper", "params"):
        params = params[key] if isinstance(params.get(key), dict) else {}
    yield from ((str(key), str(value)) for key, value in params.items())


# Reading one file, and refusing one that would take long to compose


@dataclass(frozen=True)
class YamlFile:
    settings: dict[str, Any]
    package: str | None  # from Hydra's "# @package" header
    comment: str  # the first line after that header, if it is a comment


def read_yaml(file: Path) -> YamlFile:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise _too_large(f"more than {_MOST_BYTES:,} bytes")
        text = Reader(file.read_bytes()).prefix(_MOST_BYTES).strip("\N{BYTE ORDER MARK}\0")  # as YAML decodes it
        text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
        _check_events(text)
        settings = OmegaConf.to_container(OmegaConf.create(text))
    except ReaderError as error:
        raise PrectrainError(f"Byte {error.position} is not text in UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Indent with spaces, and quote what begins with *."
        if "double-quoted" in str(error.context):
            advice = "Put a path with backslashes in single quotes."
        elif "'`'" in str(error.problem):
            advice = "Remove the ``` lines that Markdown puts round code."
        raise PrectrainError(f"Not valid YAML{line}: {error.problem}. {advice}") from None
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise PrectrainError(f"Not readable as settings. {str(error).partition(chr(10))[0]}") from None
    if not isinstance(settings, dict):
        raise PrectrainError("It holds a list, but should hold settings such as 'epochs: 3'.")
    header = re.match(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)", text)
    comment = re.match(r"(?:#\s*@package.*\n)?(?:#(.*))?", text)
    return YamlFile(
        {str(key): value for key, value in settings.items()},
        header[1] if header else None,
        ((comment and comment[1]) or "").strip(),
    )


def _check_events(text: str) -> None:
    """Measure the document without building it: OmegaConf copies what an alias names, each time."""
    count = 0
    sizes: dict[str | None, int] = {}  # by anchor
    unclosed: list[tuple[str | None, int]] = []  # each open collection's anchor, and the count before it
    for event in yaml.parse(text, yaml.SafeLoader):
        line = event.start_mark.line + 1  # type: ignore[union-attr]
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise PrectrainError(f"The alias *{event.anchor} at line {line} is inside what it names.")
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
            if event.style == '"' and re.match(r"[A-Za-z]:[\0-\x1f]", event.value):  # "C:\new" has a newline
                raise PrectrainError(f"Put the path at line {line} in single quotes, for its backslashes.")
        if count > _MOST_NODES:
            raise _too_large(f"more than {_MOST_NODES:,} keys and values, with its aliases written out")
        if len(unclosed) > _MOST_LEVELS:
            raise _too_large(f"more than {_MOST_LEVELS} levels")


def _too_large(size: str) -> PrectrainError:
    return PrectrainError(f"It has {size}. Keep data in a file of its own, which a _target_ reads.")
