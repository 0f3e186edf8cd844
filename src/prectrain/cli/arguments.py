"""Rewrites `key=value` arguments, as people type them, into what Hydra's grammar and groups accept."""

import re
from collections.abc import Sequence
from urllib.parse import quote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.cli.catalog import SECTIONS, Catalog

LAYERS = "precision.layers"


def parse(overrides: Sequence[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(overrides))


def tidy(argument: str, catalog: Catalog) -> str:
    typed_key, equals, value = argument.partition("=")
    key = typed_key.lstrip("+")
    if argument.startswith("~"):
        return argument
    if not equals:
        hint = did_you_mean(f"recipe={key}", (f"recipe={name}" for name in catalog.files["recipe"]))
        raise PrectrainError(f"Arguments take the form key=value, but got {argument!r}.{hint}")
    if key in ("recipe", *SECTIONS) and not re.match(r"[{\[]|\w+\(.*\)$", value):
        return f"{key}=" + ",".join(catalog.choose(key, word.strip("'\" ")) for word in value.split(","))
    if key == LAYERS or key.startswith(LAYERS + "."):
        return f"++{LAYERS}={_layers(key.removeprefix(LAYERS)[1:], value)}"
    if (key.partition(".")[0] in SECTIONS and "." in key) or (
        typed_key.startswith("+") and key not in catalog.files
    ):
        # A section takes whatever its target does, and a job checks that, so no one needs Hydra's plus.
        typed_key = typed_key if key.startswith("hydra") else "++" + key
    try:
        parse([f"{typed_key}={value}"])
    except HydraException:
        if not value.startswith(("[", "{", "'", '"')):  # most likely a path with =, ~, ( or an accent in it
            value = "'" + value.replace("'", "\\'") + "'"
    return f"{typed_key}={value}"


def _layers(pattern: str, value: str) -> str:
    """Return one mapping, or a sweep over several, from `.PATTERN=NAME` or `={PATTERN:NAME,...}`."""
    if pattern:
        return ",".join(f"{{{_encode(pattern)}:{name}}}" for name in value.split(","))
    if value.strip() in ("", "null"):
        return "null"
    if not re.fullmatch(r"\s*\{.*\}\s*", value):
        raise PrectrainError(f"{LAYERS} is {value!r}, but takes the form '{LAYERS}={{PATTERN:fp32,...}}'.")
    encoded = re.sub(r"(?<=[{,])([^{},:]+):", lambda match: _encode(match[1]) + ":", value)
    return re.sub(r"\{\s*\}", "null", encoded)  # merging an empty mapping would clear nothing


def _encode(pattern: str) -> str:
    """Percent-encode what Hydra cannot take in a key, or would read as a number: 0.10 is not 0.1."""
    encoded = quote(pattern.strip().strip("'\""), safe="*?").replace("~", "%7E")
    is_literal = re.fullmatch(r"[\d._e-]+|null|true|false|inf|nan", encoded, re.IGNORECASE)
    return f"%{ord(encoded[0]):02X}{encoded[1:]}" if is_literal else encoded
