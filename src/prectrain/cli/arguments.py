"""Rewrites `key=value` arguments, as people type them, into what Hydra's grammar and groups accept."""

import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.cli.catalog import SECTIONS, Catalog

LAYERS, PARAM_GROUPS = "precision.layers", "trainer.param_groups"  # their keys are patterns
OPTIONS = ("sweep", "predict", "generate", "export", "diagnose", "tune", "profile", "doctor")  # sections with no target
# A backslash that escapes nothing in Hydra's grammar, or the first one of C:\(old).
_WINDOWS_PATH = re.compile(r"(?<!\\)\\(?![\\()\[\]{}:=, \t$])|^[A-Za-z]:\\(?!\\)")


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
    if key == "generate.prompt":
        return f"++{key}={_text(value)}"
    if key == "callbacks" and "[" in value:  # a list, or a sweep over lists
        lists = (re.findall(r"[^][,'\"\s]+", each) for each in re.findall(r"\[.*?\]|[^][,\s]+", value))
        return f"{key}={','.join(catalog.combine(key, words) for words in lists)}"
    is_ours = key in ("recipe", *SECTIONS)
    is_users = typed_key.startswith("+") and key in catalog.files and "/" not in key + value and value != "null"
    if (is_ours or is_users) and not re.match(r"[{\[]|\w+\(.*\)$", value):
        names = (catalog.choose(key, word.strip("'\" ")) for word in value.split(","))
        return f"{key if is_ours else typed_key}={','.join(names)}"
    if f"{key}.".startswith(f"{LAYERS}."):
        return _layers(key.removeprefix(LAYERS)[1:], value)
    if f"{key}.".startswith(f"{PARAM_GROUPS}."):
        return _param_groups(key.removeprefix(PARAM_GROUPS)[1:], value)
    if (key.partition(".")[0] in (*SECTIONS, *OPTIONS) and ("." in key or value.startswith("{"))) or (
        typed_key.startswith("+") and key.partition("@")[0] not in catalog.files
    ):
        # A section takes whatever its target does, and a job checks that, so no one needs Hydra's plus.
        typed_key = typed_key if key.startswith("hydra") else "++" + key
    return f"{typed_key}={_value(value)}"


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _text(value: str) -> str:
    """Take prose as it is, with its commas, brackets and dollar signs, unless it is quoted for Hydra already."""
    if re.fullmatch(r"""('[^']*'|"[^"]*")(,('[^']*'|"[^"]*"))*|\$\{oc\.env:\w+\}""", value):
        return value
    return quoted(re.sub(r"(\\*)\$\{", r"\1\1\\${", value))


def _value(value: str) -> str:
    if value.startswith(("[", "{", "'", '"')):
        return value
    if _WINDOWS_PATH.search(value) and not re.match(r"\w+\(.*\)$", value):
        return ",".join(map(quoted, re.split(r",(?! )", value)))  # "Smith, J" is a name, and a,b a sweep
    try:
        parse([f"key={value}"])
    except HydraException:  # most likely a path with =, ~, ( or an accent in it
        return quoted(value)
    return value


def _layers(pattern: str, value: str) -> str:
    """Rewrite `.PATTERN=NAME` or `={PATTERN:NAME,...}`."""
    if pattern:
        return f"++{LAYERS}.{_encode(pattern)}={value}"
    return f"++{LAYERS}={_mapping(LAYERS, value, 'fp32', before='')}"


def _param_groups(rest: str, value: str) -> str:
    """Rewrite `.PATTERN.OPTION=VALUE`, `.PATTERN={OPTION:VALUE}` or `={PATTERN:{OPTION:VALUE},...}`."""
    if not rest:
        return f"++{PARAM_GROUPS}=" + _mapping(PARAM_GROUPS, value, "{lr:1e-4}", before=r"\s*(?:\{|null)")
    if value.lstrip().startswith("{") or value == "null":
        return f"++{PARAM_GROUPS}.{_encode(rest)}={value}"
    pattern, _, option = rest.rpartition(".")
    if not pattern:
        raise PrectrainError(
            f"{PARAM_GROUPS}.{rest} needs an option, as in {PARAM_GROUPS}.{rest}.lr={value} "
            f"or {PARAM_GROUPS}.{rest}.frozen=true."
        )
    return f"++{PARAM_GROUPS}.{_encode(pattern)}.{option}={value}"


def _mapping(key: str, value: str, example: str, before: str) -> str:
    """Encode the keys of a mapping, or of a sweep over several, whose values begin with `before`."""
    if value.strip() in ("", "null"):
        return "null"
    if not re.fullmatch(r"\s*\{.*\}\s*", value):
        raise PrectrainError(f"{key} is {value!r}, but takes the form '{key}={{PATTERN:{example},...}}'.")
    encoded = re.sub(rf"(?<=[{{,])([^{{}},:]+):(?={before})", lambda match: _encode(match[1]) + ":", value)
    return re.sub(r"\{\s*\}", "null", encoded)  # merging an empty mapping would clear nothing


def _encode(pattern: str) -> str:
    """Spell as _x2A_ what Hydra cannot take in a key, or would read as a number: 0.10 is not 0.1."""
    awkward = r"[^a-z0-9_]|^\d|_(?=x)|^(?=(?:null|true|false|inf|nan)$)."
    return re.sub(awkward, lambda match: f"_x{ord(match[0]):X}_", pattern.strip().strip("'\""), flags=re.I)


def decode(pattern: str) -> str:
    return re.sub(r"_x([0-9A-F]+)_", lambda match: chr(int(match[1], 16)), pattern)


def typed_keys(overrides: Sequence[Override]) -> list[str]:
    """Return the dotted keys that one job's arguments set, with those inside `key={...}`."""
    keys = []
    for override in overrides:
        if not override.is_delete():
            keys.append(override.key_or_group)
            if isinstance(value := override.value(), dict):
                keys += [f"{override.key_or_group}.{name}" for name in value]
    return keys
