"""Reads one YAML file of settings, and refuses one that would take long to compose."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml.reader import Reader, ReaderError

from prectrain.base.errors import PrectrainError

MOST_BYTES = 500_000
MOST_NODES = 20_000  # keys and values, with each alias written out
MOST_LEVELS = 30


@dataclass(frozen=True)
class YamlFile:
    settings: dict[str, Any]
    package: str | None  # from Hydra's "# @package" header
    comment: str  # the first line after that header, if it is a comment


def read_yaml(file: Path) -> YamlFile:
    try:
        if file.stat().st_size > MOST_BYTES:
            raise _too_large(f"more than {MOST_BYTES:,} bytes")
        text = Reader(file.read_bytes()).prefix(MOST_BYTES).strip("\N{BYTE ORDER MARK}\0")  # as YAML decodes it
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
        if count > MOST_NODES:
            raise _too_large(f"more than {MOST_NODES:,} keys and values, with its aliases written out")
        if len(unclosed) > MOST_LEVELS:
            raise _too_large(f"more than {MOST_LEVELS} levels")


def _too_large(size: str) -> PrectrainError:
    return PrectrainError(f"It has {size}. Keep data in a file of its own, which a _target_ reads.")
