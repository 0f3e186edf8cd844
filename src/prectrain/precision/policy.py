"""The precision policy, a small immutable value, and the patterns of its `layers`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import nn

from prectrain.base.errors import PrectrainError, did_you_mean, one_of
from prectrain.base.modules import dotted, is_stock

HALF = (torch.float16, torch.bfloat16)


class Format(NamedTuple):
    stored: torch.dtype
    compute: torch.dtype
    fp8: bool = False  # for the products of linear layers


FORMATS = {
    "fp32": Format(torch.float32, torch.float32),
    "bf16-amp": Format(torch.float32, torch.bfloat16),
    "fp16-amp": Format(torch.float32, torch.float16),
    "bf16-pure": Format(torch.bfloat16, torch.bfloat16),
    "fp16-pure": Format(torch.float16, torch.float16),
    "fp8-amp": Format(torch.float32, torch.bfloat16, fp8=True),
    "fp8-pure": Format(torch.bfloat16, torch.bfloat16, fp8=True),
}
_CHOICES = {
    "update": ("auto", "kahan", "stochastic", "master", "nearest"),
    "state": ("auto", "8bit"),
    "repair": ("auto", "strict", "none"),
    "emulate": ("auto", "always", "never"),
    "audit": ("widen", "warn", "raise", "off"),
}
_FAMILIES = {
    **dict.fromkeys(("fp32", "32", "float32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "16", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp8", "float8"), "fp8"),
}
_KINDS = {"amp": "amp", "mixed": "amp", "pure": "pure", "true": "pure"}
_SHORT = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def dtype_name(dtype: torch.dtype) -> str:
    return _SHORT.get(dtype) or str(dtype).removeprefix("torch.")


def canonical_name(spelling: object, key: str = "precision") -> str:
    """Return the policy name that `spelling` means, such as "bf16-amp" for "BF16-mixed"."""
    head, _, tail = str(spelling).strip().lower().removeprefix("torch.").replace("_", "-").partition("-")
    family, kind = _FAMILIES.get(head), _KINDS.get(tail)
    if family == "fp32" and (kind == "pure" or not tail):
        return "fp32"
    if family and not tail:
        raise PrectrainError(
            f"{key} {spelling!r} is ambiguous. Choose {family}-amp (fp32 weights, {family} compute) "
            f"or {family}-pure ({'bf16 weights' if family == 'fp8' else family + ' weights too'})."
        )
    if f"{family}-{kind}" not in FORMATS:
        hint = did_you_mean(spelling, FORMATS)
        raise PrectrainError(f"Unknown {key} {spelling!r}.{hint} Choose from {', '.join(FORMATS)}.")
    return f"{family}-{kind}"


class _Layers(Mapping[str, str]):
    """A read-only mapping that, unlike MappingProxyType, can be hashed, copied and pickled."""

    def __init__(self, entries: dict[str, str]) -> None:
        self._entries = entries

    def __getitem__(self, pattern: str) -> str:
        return self._entries[pattern]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Layers):  # later entries win, so order is part of the value
            return list(self.items()) == list(other.items())
        return self._entries == other

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


def _flatten_layers(layers: object, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield (pattern, name). A command line turns `features.0=fp32` into nested mappings."""
    if not isinstance(layers, Mapping):
        raise PrectrainError(f"layers must map patterns to precisions, as {{'head': 'fp32'}}, but is {layers!r}.")
    for key, value in layers.items():
        pattern = prefix + (key.__name__ if isinstance(key, type) else str(key))
        if isinstance(value, Mapping):
            yield from _flatten_layers(value, pattern + ".")
        else:
            yield pattern, canonical_name(value, f"precision for layers[{pattern!r}]:")


@dataclass(frozen=True, repr=False)
class PrecisionPolicy:
    """Which dtypes to store and compute in, with exceptions by layer and by function.

    Attributes:
        name: fp32, bf16-amp, fp16-amp, fp8-amp, bf16-pure, fp16-pure or fp8-pure.
        layers: maps a glob over module or parameter names, or a class name, to one of those names.
            Later entries win.
        update: how half-precision weights are stepped: auto, kahan, stochastic, master or nearest.
        repair: auto (repair and say so), strict (raise instead) or none (stock torch).
        emulate: half-precision CPU kernels through fp32: auto (where not native), always or never.
        fp32_ops: names of torch functions that always run in fp32, such as "softmax".
        tf32: lets fp32 matrix products and convolutions use TF32 on CUDA.
        audit: where a step is far off fp32's: widen (go on with the fewest layers in fp32), warn, raise or off.
        state: how Adam's moments are stored: auto (bf16 or fp32, as `update` needs) or 8bit.
    """

    name: str = "fp32"
    layers: Mapping[str, str] = field(default_factory=dict)
    update: str = "auto"
    repair: str = "auto"
    emulate: str = "auto"
    fp32_ops: Sequence[str] = ()
    tf32: bool = False
    audit: str = "widen"
    state: str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.tf32, bool):
            raise PrectrainError(f"tf32 must be true or false, but is {self.tf32!r}.")
        if self.audit is False:  # what YAML makes of `off`
            object.__setattr__(self, "audit", "off")
        ops = self.fp32_ops or ()
        cleaned = {
            "name": canonical_name(self.name),
            "layers": _Layers(dict(_flatten_layers(self.layers or {}))),
            "fp32_ops": tuple(
                map(_op_name, ops if isinstance(ops, Sequence | set) and not isinstance(ops, str) else [ops])
            ),
            **{key: one_of(key, getattr(self, key), choices) for key, choices in _CHOICES.items()},
        }
        for key, value in cleaned.items():
            object.__setattr__(self, key, value)

    def to_dict(self) -> dict[str, object]:
        """Return plain values, for YAML or JSON, that `PrecisionPolicy(**values)` takes back."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        return values | {"layers": dict(self.layers), "fp32_ops": list(self.fp32_ops)}

    def __repr__(self) -> str:
        default = PrecisionPolicy(self.name).to_dict()
        changed = [f", {key}={value!r}" for key, value in self.to_dict().items() if value != default[key]]
        return f"PrecisionPolicy({self.name!r}{''.join(changed)})"


OP_NAMESPACES = (torch, torch.nn.functional, torch.Tensor, torch.special, torch.linalg, torch.fft)


def _op_name(op: object) -> str:
    """Return the bare name of a torch function, given itself or as "torch.nn.functional.softmax"."""
    name = op.rpartition(".")[2] if isinstance(op, str) else getattr(op, "__name__", repr(op))
    for prefix in ("special_", "linalg_", "fft_"):
        name = name.removeprefix(prefix)
    if not any(callable(getattr(space, name, None)) and name.islower() for space in OP_NAMESPACES):
        known = {key for space in OP_NAMESPACES for key in dir(space) if key.islower() and key[0] != "_"}
        raise PrectrainError(
            f"fp32_ops names {op!r}, which is no torch function.{did_you_mean(name, known)} "
            "To keep a module in fp32, use layers."
        )
    return name


def as_policy(precision: "str | PrecisionPolicy") -> PrecisionPolicy:
    return precision if isinstance(precision, PrecisionPolicy) else PrecisionPolicy(precision)


def layers_override(layers: Mapping[str, str]) -> str:
    """Return the command-line argument that sets `layers`, quoted for a shell."""
    entries = ",".join(f"{pattern}:{name}" for pattern, name in layers.items())
    return f"'++precision.layers={{{entries}}}'"


def override(old: PrecisionPolicy, new: PrecisionPolicy) -> str:
    """Return the command-line arguments that give `old` the name, layers, update and state of `new`."""
    words = [f"precision.name={new.name}"] if new.name != old.name else []
    if old.layers.keys() - new.layers.keys():
        words.append("precision.layers=null")
    if new.layers and new.layers != old.layers:
        words.append(layers_override(new.layers))
    for key in ("update", "state"):
        if getattr(new, key) != getattr(old, key):
            words.append(f"precision.{key}={getattr(new, key)}")
    return " ".join(words)


def matches(pattern: str, name: str, module: nn.Module | None) -> bool:
    """Whether a pattern of `layers` takes this module, or with None, this parameter."""
    if pattern == name or fnmatchcase(name, pattern):
        return True
    # Only a pattern with a capital is tried on class names, or "*2*" would take every Conv2d.
    if module is None or (pattern == pattern.lower() and pattern != type(module).__name__):
        return False
    return any(
        fnmatchcase(kind.__name__, pattern.removeprefix("torch.").removeprefix("nn.")) for kind in type(module).__mro__
    )


def widened_policy(
    policy: PrecisionPolicy,
    roots: Mapping[str, nn.Module],
    fp8_layers: Collection[str],
    layers: Collection[str],
    apart: Collection[str],
    bf16: Collection[str],
) -> PrecisionPolicy:
    """Return the policy of `Plan.widened`, in few entries."""
    added: dict[str, str] = {}
    rules = [("", policy.name), *policy.layers.items()]
    # With each module or parameter: its parent's rule, whether that is upcast, and what the nearest new entry above
    # it says, which beats every old one.
    waiting: list[tuple[str, nn.Module | None, int, bool, str | None]]
    waiting = [(name, root, 0, False, "fp32" if "" in layers else None) for name, root in reversed(list(roots.items()))]
    while waiting:
        name, module, rule, upcast, given = waiting.pop()
        rule = max([rule, *(n for n in range(1, len(rules)) if matches(rules[n][0], name, module))])
        if module is not None and (name in layers or (name in apart and _has_work(module))):
            upcast = name in layers
        wanted = "fp32" if upcast else rules[rule][1]
        layer = name if module is not None else name.rpartition(".")[0]
        if wanted.startswith("fp8") and (layer in bf16 or (given and layer not in fp8_layers)):
            wanted = wanted.replace("fp8", "bf16")  # an entry would force fp8 on what the plan has passed over
        if wanted != (given or rules[rule][1]):
            given = added[name] = wanted
        if module is not None:
            parts = [*((key, None) for key, _ in module.named_parameters(recurse=False)), *module.named_children()]
            waiting += [(dotted(name, key), part, rule, upcast, given) for key, part in reversed(parts)]
    if "" in layers:  # the model has no name, so it is the default that becomes fp32
        return replace(policy, name="fp32", layers=added)
    kept = {pattern: name for pattern, name in policy.layers.items() if pattern not in added}
    return replace(policy, layers=kept | added)


def _has_work(module: nn.Module) -> bool:
    """An activation or a dropout follows its input's dtype, so no entry has to keep it in half precision."""
    return not is_stock(module) or next(module.parameters(), None) is not None
