"""`param_groups`: optimizer options, or freezing, by the patterns that `layers` takes."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean, require
from prectrain.base.modules import dotted
from prectrain.base.torch_internals import all_children
from prectrain.base.types import Options
from prectrain.precision.plan import STATISTICS_NORM
from prectrain.precision.policy import matches

FROZEN = "frozen"


class Groups:
    """A pattern covers everything inside a module that it matches. Where two set an option, the later wins."""

    def __init__(self, given: Any, modules: Mapping[str, nn.Module]) -> None:
        require(isinstance(given or {}, Mapping), "param_groups", given, "a dict from patterns to options")
        self.rules = dict(_flattened(given or {}))
        self._modules = modules
        self._patterns: dict[str, set[str]] = {}  # by the name of a parameter or a module
        if not self.rules:
            return
        for prefix, root in modules.items():
            self._visit(prefix, root, set())
        for pattern in self.rules:
            if not any(pattern in found for found in self._patterns.values()):
                known = sorted(filter(None, self._patterns), key=lambda name: (len(name), name))
                hint = did_you_mean(pattern, known, 3) or f" Names include {', '.join(known[:12])}."
                raise PrectrainError(
                    f"The param_groups pattern {pattern!r} matches no module, parameter or class.{hint}"
                )

    def _visit(self, name: str, module: nn.Module | None, inherited: set[str]) -> None:
        found = self._patterns[name] = inherited | {each for each in self.rules if matches(each, name, module)}
        if module is not None:
            for key, _ in module.named_parameters(recurse=False, remove_duplicate=False):
                self._visit(dotted(name, key), None, found)
            for key, child in all_children(module):
                self._visit(dotted(name, key), child, found)

    def _options(self, names: list[str]) -> dict[str, Any]:
        """Return the options for a parameter or a module with these names, and a name for their combination."""
        found = [pattern for pattern in self.rules if any(pattern in self._patterns.get(name, ()) for name in names)]
        options = {key: value for pattern in found for key, value in self.rules[pattern].items()}
        return options | {"name": "+".join(pattern for pattern in found if self.rules[pattern].keys() - {FROZEN})}

    def freeze(self) -> None:
        """A frozen BatchNorm's statistics stand still too."""
        if not self.rules:
            return
        for prefix, root in self._modules.items():
            for param, names in names_by_parameter(dict(root.named_parameters(prefix, remove_duplicate=False))).items():
                if (frozen := self._options(names).get(FROZEN)) is not None:
                    param.requires_grad_(not frozen)
            for name, module in root.named_modules(prefix=prefix):
                if isinstance(module, STATISTICS_NORM) and self._options([name]).get(FROZEN):
                    module.eval()

    def split(self, optimizer: Optimizer, params: Mapping[Tensor, list[str]]) -> None:
        """Move the parameters that have options into groups of their own, after the others."""
        if not self.rules:
            return
        plain: list[dict[str, Any]] = []
        special: list[dict[str, Any]] = []
        for group in optimizer.param_groups:
            parts: dict[str, tuple[dict[str, Any], list[int]]] = {"": ({}, [])}
            for index, param in enumerate(group["params"]):
                options = self._options(params.get(param, []))
                options.pop(FROZEN, None)
                parts.setdefault(options["name"], (options, []))[1].append(index)
            for name, (options, indices) in parts.items():
                _check(options, group, optimizer)
                listed: list[str] = [key for key in ("params", "param_names") if key in group]
                lists = {key: [group[key][n] for n in indices] for key in listed}
                if indices:
                    (special if name else plain).append({**group, **options, **lists})
        if special:
            optimizer.param_groups[:] = plain + special  # in place, as a wrapper such as SAM shares the list

    def scheduler_for(self, scheduler: Any) -> Any:
        """OneCycleLR would give every group its one `max_lr`, so keep the rates in proportion."""
        if isinstance(scheduler, Mapping):
            return {name: self.scheduler_for(each) for name, each in scheduler.items()}
        peak = scheduler.keywords.get("max_lr") if isinstance(scheduler, partial) else None
        if not isinstance(peak, int | float) or not any("lr" in options for options in self.rules.values()):
            return scheduler

        def build(optimizer: Optimizer, **options: Any) -> Any:
            base = optimizer.defaults["lr"]
            return scheduler.func(
                optimizer, **options | {"max_lr": [peak * g["lr"] / base for g in optimizer.param_groups]}
            )

        build.__wrapped__ = scheduler.func  # type: ignore[attr-defined]  # so that its signature shows
        return partial(build, **scheduler.keywords)


def names_by_parameter(params: Mapping[str, Tensor]) -> dict[Tensor, list[str]]:
    names: dict[Tensor, list[str]] = {}
    for name, param in params.items():
        names.setdefault(param, []).append(name)
    return names


def _flattened(given: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (pattern, options). A command line turns `backbone.0.lr=1e-5` into nested mappings."""
    for key, value in given.items():
        pattern = prefix + (key.__name__ if isinstance(key, type) else str(key))
        if value is None:  # how a recipe unsets an inherited entry
            continue
        require(isinstance(value, Mapping), f"param_groups[{pattern!r}]", value, "options, such as {'lr': 1e-5}")
        options = {name: option for name, option in value.items() if not isinstance(option, Mapping)}
        is_switch = isinstance(options.get(FROZEN, False), bool)
        require(is_switch, f"param_groups[{pattern!r}]['frozen']", options.get(FROZEN), "true or false")
        if options or not value:
            yield pattern, options
        yield from _flattened({name: part for name, part in value.items() if name not in options}, pattern + ".")


def _check(options: Options, group: Mapping[str, Any], optimizer: Optimizer) -> None:
    known = [key for key in (*group, FROZEN) if key not in ("params", "param_names")]
    for key in options.keys() - {"name"}:
        where, value = f"param_groups[{options['name']!r}]", options[key]
        if key not in known:
            raise PrectrainError(
                f"{where} sets {key!r}, which is no option of {type(optimizer).__name__}.{did_you_mean(key, known)} "
                f"The options are {', '.join(known)}."
            )
        if "initial_lr" in group:
            raise PrectrainError(
                f"{where} comes too late for a scheduler that is built already. Pass a factory for it."
            )
        if isinstance(group[key], int | float) and not isinstance(group[key], bool):
            require(isinstance(value, int | float) and value >= 0, f"{where}[{key!r}]", value, "a number of at least 0")
