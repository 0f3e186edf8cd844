"""Builds what a `_target_` names.

Hydra's `instantiate` wraps every failure alike. Here a mistake in the settings is a short message with the
nearest spelling, and a failure inside the user's code stays the exception that it was.
"""

import inspect
import pkgutil
import pydoc
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from prectrain.base.errors import PrectrainError, did_you_mean

_LIBRARIES = ("torch", "torchvision", "prectrain")
_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")


def locate(path: object, key: str) -> Callable[..., object]:
    """Import the function or class at the dotted `path`."""
    parts = str(path).split(".")
    if not all(map(str.isidentifier, parts)):
        raise PrectrainError(f"{key} is {path!r}, but must be a dotted name, such as my_module.MyClass.")
    try:
        found = pydoc.locate(str(path))
    except pydoc.ErrorDuringImport as error:
        raise error.value from None  # type: ignore[misc]  # the module is there, and fails by itself
    if found is None:
        raise PrectrainError(f"{key} is {path}, but {_first_missing(parts)}")
    if not callable(found):
        raise PrectrainError(f"{key} is {path}, which is no function or class.")
    return found


def _first_missing(parts: list[str]) -> str:
    *outer, last = parts
    if not outer:
        hint = did_you_mean(last, (module.name for module in pkgutil.iter_modules()))
        return f"Python finds no module {last!r}.{hint} Run from the folder that holds it, or set PYTHONPATH."
    if (parent := pydoc.locate(".".join(outer))) is None:
        return _first_missing(outer)
    return f"{'.'.join(outer)} has no {last!r}.{did_you_mean(last, dir(parent))}"


def parameters(target: Callable[..., object]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:  # a builtin, which may take anything
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def _named(target: Callable[..., object]) -> list[str]:
    found = parameters(target).values()
    return [each.name for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def takes(target: Callable[..., object], name: str) -> bool:
    found = parameters(target)
    return name in (*found, *_HYDRA_KEYS) or any(each.kind == each.VAR_KEYWORD for each in found.values())


def missing(target: Callable[..., object], given: Collection[str], positional: int = 0) -> list[str]:
    """Return the arguments that `target` still needs after `positional` ones and those named in `given`."""
    return [
        each.name
        for each in list(parameters(target).values())[positional:]
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.name not in given
    ]


def build(node: object, key: str, *args: object, **extra: object) -> Any:
    """Return `node` with each mapping that has a `_target_` replaced by what calling that gives."""
    if isinstance(node, list):
        return [build(item, f"{key}.{index}") for index, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    if "_target_" not in node:
        return {name: build(value, f"{key}.{name}") for name, value in node.items()}
    path = node["_target_"]
    target = locate(path, f"{key}._target_")
    is_library = str(getattr(target, "__module__", "")).partition(".")[0] in _LIBRARIES
    kwargs = {}
    for name, value in node.items():
        if not takes(target, name) and value is not None:  # null is how a recipe unsets an inherited key
            raise _unknown(key, name, path, _named(target))
        if takes(target, name) and name not in _HYDRA_KEYS:
            if is_library and name in parameters(target):
                _check_type(f"{key}.{name}", value, parameters(target)[name])
            kwargs[name] = build(value, f"{key}.{name}") if node.get("_recursive_", True) else value
    args, kwargs = (*args, *build(node.get("_args_", []), f"{key}._args_")), kwargs | extra
    if node.get("_partial_"):
        return partial(target, *args, **kwargs)
    require_arguments(target, key, kwargs, len(args))
    try:
        return target(*args, **kwargs)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if refused and refused[1] in node:  # passed on through **kwargs
            known = [name for owner in getattr(target, "__mro__", [target]) for name in _named(owner)]
            raise _unknown(key, refused[1], path, [name for name in (*known, *node) if name != refused[1]]) from None
        if is_library and not args:
            raise PrectrainError(f"{path} refused the settings under {key}: {error}") from None
        raise


def require_arguments(target: Callable[..., object], key: str, given: Collection[str], positional: int) -> None:
    if needed := missing(target, given, positional):
        name = getattr(target, "__name__", target)
        raise PrectrainError(f"{name} needs {', '.join(needed)}. Add {key}.{needed[0]}=VALUE.")


def _unknown(key: str, name: str, path: str, known: Collection[str]) -> PrectrainError:
    hint = did_you_mean(name, [*known, "_target_"])
    names = [each for each in dict.fromkeys(known) if each not in _HYDRA_KEYS]
    return PrectrainError(f"Unknown key '{key}.{name}'.{hint} {path} takes {', '.join(names) or 'no arguments'}.")


def _check_type(key: str, value: object, parameter: inspect.Parameter) -> None:
    """Refuse a word for a number or a switch. Torch would fail much later, or take "flase" as true."""
    is_switch = isinstance(parameter.default, bool) and "str" not in str(parameter.annotation)
    is_number = isinstance(parameter.default, float) or parameter.annotation in (int, float, "int", "float")
    if is_switch and isinstance(value, str):
        raise PrectrainError(f"{key} must be true or false, but is {value!r}.")
    if is_number and (value is None or isinstance(value, str | bool)):
        raise PrectrainError(f"{key} must be a number, but is {value!r}.")
