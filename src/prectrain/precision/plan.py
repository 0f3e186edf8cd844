"""Policy x model x device -> a stored and a compute dtype for each tensor."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from prectrain.base import torch_internals
from prectrain.base.device import has_native_kernels, require_dtype
from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.base.modules import dotted, is_stock, overlapping
from prectrain.base.tensors import is_castable
from prectrain.precision import fp8, originals
from prectrain.precision.policy import FORMATS, HALF, PrecisionPolicy, dtype_name, matches, widened_policy
from prectrain.precision.savings import Savings

# BatchNorm and InstanceNorm: their running statistics stall in half precision.
STATISTICS_NORM = torch_internals.NormBase
_MOST_ROWS = 24


@dataclass(frozen=True)
class Entry:
    """What the plan says of one parameter."""

    layer: str
    kind: str
    size: int
    stored: torch.dtype
    compute: torch.dtype
    why: str
    fp8: bool = False  # whether its layer's products are


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """The dtypes in which a policy stores and computes each layer of a model. Print it for a table.

    Attributes:
        roots: the model under "", and each frozen module under its name.
        entries: an `Entry` for each floating-point parameter, by name.
        regions: the modules that compute in another dtype than their parent.
        weight_dtypes: the parameters that decide the dtype of the operations on them.
        loss_scaling: whether a gradient passes through fp16.
        fp8_layers: the linear layers whose products are in fp8.
        updates: how each optimizer steps half-precision weights.
        savings: how the step is made to fit the memory.
    """

    policy: PrecisionPolicy
    device: torch.device
    roots: Mapping[str, nn.Module]
    entries: Mapping[str, Entry]
    regions: Mapping[str, torch.dtype]
    weight_dtypes: Mapping[str, torch.dtype]
    loss_scaling: bool
    fp8_layers: Mapping[str, nn.Module]
    updates: Mapping[str, str] = field(default_factory=dict)
    savings: Savings = field(default_factory=Savings)

    @classmethod
    def of(cls, policy: PrecisionPolicy, roots: Mapping[str, nn.Module], device: torch.device) -> "Plan":
        found = _Resolver(policy, roots)
        plan = cls(
            policy,
            device,
            roots,
            found.entries,
            found.regions,
            found.weight_dtypes,
            found.loss_scaling,
            found.fp8_layers,
        )
        for dtype in plan.halves:
            require_dtype(device, dtype)
        if plan.asks_for_fp8:
            fp8.is_emulated(device, policy.emulate)
        return plan

    def widened(self, layers: Collection[str], apart: Collection[str] = (), bf16: Collection[str] = ()) -> "Plan":
        """Return the plan in which the modules named in `layers` are in fp32.

        Args:
            apart: modules that stay as they are even where their parent goes to fp32.
            bf16: fp8 layers that go back to bf16.
        """
        policy = widened_policy(self.policy, self.roots, self.fp8_layers, layers, apart, bf16)
        return self.under(policy)

    def under(self, policy: PrecisionPolicy) -> "Plan":
        """Return the plan for another policy, with the same savings."""
        return replace(Plan.of(policy, self.roots, self.device), savings=self.savings)

    @property
    def asks_for_fp8(self) -> bool:
        return any(FORMATS[name].fp8 for name in (self.policy.name, *self.policy.layers.values()))

    @cached_property
    def compute(self) -> torch.dtype:
        return FORMATS[self.policy.name].compute

    @cached_property
    def halves(self) -> tuple[torch.dtype, ...]:
        """The half-precision dtypes in which anything is stored or computed."""
        used = {self.compute, *self.regions.values()}
        used |= {dtype for entry in self.entries.values() for dtype in (entry.stored, entry.compute)}
        return tuple(dtype for dtype in HALF if dtype in used)

    @cached_property
    def emulated(self) -> tuple[torch.dtype, ...]:
        """The half-precision dtypes whose CPU kernels run through fp32."""
        if self.device.type != "cpu" or self.policy.emulate == "never":
            return ()
        always = self.policy.emulate == "always"
        return tuple(dtype for dtype in self.halves if always or not has_native_kernels(self.device, dtype))

    @property
    def kernels(self) -> str:
        """One line on whether half precision runs natively or is emulated."""

        def how(dtype: torch.dtype) -> str:
            if dtype in self.emulated:
                return "emulated through fp32 kernels"
            return "native" if has_native_kernels(self.device, dtype) else "on stock torch's slow fallback"

        parts = [f"{dtype_name(dtype)} {how(dtype)}" for dtype in self.halves]
        if self.asks_for_fp8:
            way = "emulated" if fp8.is_emulated(self.device, self.policy.emulate) else "native"
            parts.append(f"fp8 {way} in {len(self.fp8_layers)} linear layers")
        return ", ".join(parts) or "fp32 native"

    def __repr__(self) -> str:
        rows = [("layer", "type", "parameters", "stored", "compute", "why"), *self._rows()]
        widths = [max(len(row[column]) for row in rows) for column in range(6)]
        scaling = "dynamic loss scaling" if self.loss_scaling else "no loss scaling"
        lines = [f"{self.policy.name} on {self.device}: {self.kernels}; {scaling}"]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"update: {how}" for how in dict.fromkeys(self.updates.values())]
        if self.savings:
            lines.append(f"memory: {self.savings}")
        if self.policy.fp32_ops:
            lines.append(f"always in fp32: {', '.join(self.policy.fp32_ops)}")
        return "\n".join(lines)

    def _rows(self) -> Iterator[tuple[str, ...]]:
        """One row a layer while that is short; then numbered layers are folded, and then all alike."""
        treatments: dict[str, set[tuple[object, ...]]] = {}
        for entry in self.entries.values():
            treatments.setdefault(entry.layer, set()).add((entry.stored, entry.compute, entry.why, entry.fp8))
        items = [
            (entry.layer if entry.layer and len(treatments[entry.layer]) == 1 else path, entry)
            for path, entry in self.entries.items()
        ]
        groups: dict[tuple[object, ...], list[tuple[str, Entry]]] = {}
        for fold in (str, _unnumbered, lambda name: ""):
            groups = {}
            for name, entry in items:
                key = (fold(name), entry.kind, entry.stored, entry.compute, entry.why, entry.fp8)
                groups.setdefault(key, []).append((name, entry))
            if len(groups) <= _MOST_ROWS:
                break
        for (folded, *_), members in groups.items():
            (first, entry), count = members[0], len({name for name, _ in members})
            label = first if count == 1 else f"{folded or first + ', ...'} ({count} layers)"
            size = f"{sum(member.size for _, member in members):,}"
            compute = "fp8" if entry.fp8 else dtype_name(entry.compute)
            yield label, entry.kind, size, dtype_name(entry.stored), compute, entry.why
        for name in self.regions:
            if not any(path.startswith(name + ".") or not name for path in self.entries):
                yield name, "", "0", "", dtype_name(self.regions[name]), "layers"


class _Use(NamedTuple):
    """One of the places that hold a parameter."""

    rule: int
    path: str
    layer: str
    module: nn.Module


class _Resolver:
    """Walks the modules, and finds the last of the policy's rules that matches each."""

    def __init__(self, policy: PrecisionPolicy, roots: Mapping[str, nn.Module]) -> None:
        self.entries: dict[str, Entry] = {}
        self.regions: dict[str, torch.dtype] = {}
        self.weight_dtypes: dict[str, torch.dtype] = {}
        self.loss_scaling = False
        self.fp8_layers: dict[str, nn.Module] = {}
        self._rules = [("", policy.name), *policy.layers.items()]  # rule 0 is the default
        self._matched = {0}
        self._names: set[str] = set()  # all that a pattern could match
        self._uses: dict[nn.Parameter, list[_Use]] = {}
        self._linears: dict[str, tuple[nn.Linear, int]] = {}  # with the rule for each one's weight
        for name, root in roots.items():
            self._visit(name, root, 0, trained=not name)
        self._require_matches()
        buffers = [buffer for root in roots.values() for buffer in root.buffers()]
        sharing = {tensor for group in overlapping([*self._uses, *buffers]) for tensor in group}
        for param, uses in self._uses.items():
            self._add_entries(param, uses, param in sharing)
        self._choose_fp8(roots)

    def _last_rule(self, name: str, module: nn.Module | None, inherited: int) -> int:
        self._names.update([name, type(module).__name__] if module is not None else [name])
        hits = [n for n, (pattern, _) in enumerate(self._rules) if n and matches(pattern, name, module)]
        self._matched.update(hits)
        return max([inherited, *hits])

    def _visit(self, name: str, module: nn.Module, parent: int, trained: bool) -> None:
        rule = self._last_rule(name, module, parent)
        compute = self._compute_of(rule)
        if compute != self._compute_of(parent):
            self.regions[name] = compute
        # A forward of the user's own may multiply matrices although it has no parameters.
        self.loss_scaling |= trained and compute == torch.float16 and not is_stock(module)
        for key, param in module.named_parameters(recurse=False, remove_duplicate=False):
            own = self._last_rule(dotted(name, key), None, rule)
            if not is_castable(param):
                continue
            if isinstance(module, nn.Linear) and key == "weight":
                self._linears[name] = module, own
            self._uses.setdefault(param, []).append(_Use(own, dotted(name, key), name, module))
            if not isinstance(module, STATISTICS_NORM):
                self.loss_scaling |= trained and self._compute_of(own) == torch.float16
                if own != rule:
                    self.weight_dtypes[dotted(name, key)] = self._compute_of(own)
        for key, child in torch_internals.all_children(module):
            self._visit(dotted(name, key), child, rule, trained)

    def _require_matches(self) -> None:
        for index, (pattern, _) in enumerate(self._rules):
            if index not in self._matched:
                known = sorted(self._names - {""}, key=lambda name: (len(name), name))
                hint = did_you_mean(pattern, known, 3) or f" Names include {', '.join(known[:12])}."
                raise PrectrainError(f"The layers pattern {pattern!r} matches no module, parameter or class.{hint}")

    def _choose_fp8(self, roots: Mapping[str, nn.Module]) -> None:
        """The policy's own name takes the layers that gain. An entry of `layers` takes all that can run."""
        asked = {name: each for name, each in self._linears.items() if FORMATS[self._rules[each[1]][1]].fp8}
        heads = set().union(*map(fp8.heads, roots.values())) if asked else set()
        for name, (layer, rule) in asked.items():
            against = fp8.why_not(layer)
            if not rule and layer in heads:
                against = "the output head"
            elif not rule and not against and not fp8.gains(layer):
                against = f"{layer.in_features} x {layer.out_features} is too small to gain"
            if against:
                why = f"not fp8: {against}"
            else:
                self.fp8_layers[name] = layer
                why = f"layers[{self._rules[rule][0]!r}]" if rule else "large enough to gain"
            for path in {dotted(name, "weight"), dotted(name, "bias")} & self.entries.keys():
                self.entries[path] = replace(self.entries[path], why=why, fp8=not against)

    def _compute_of(self, rule: int) -> torch.dtype:
        return FORMATS[self._rules[rule][1]].compute

    def _add_entries(self, param: nn.Parameter, uses: list[_Use], shares: bool) -> None:
        """A tied parameter is stored once, as its last rule says, and computed as each of its places says."""
        pattern, name = self._rules[max(use.rule for use in uses)]
        stored, why = FORMATS[name].stored, f"layers[{pattern!r}]" if pattern else "policy"
        if (
            not param.requires_grad
            and param.dtype in HALF
            and name.endswith("-amp")
            and not originals.was_rounded(param)
        ):
            stored, why = param.dtype, "frozen, keeps its dtype"
        if shares:  # one dtype keeps the tie, and two half-precision views could not share a residual
            stored, why = torch.float32, "shares memory with another tensor"
        size = 0 if nn.parameter.is_lazy(param) else param.numel()
        for index, (rule, path, layer, module) in enumerate(uses):
            kind, compute = type(module).__name__, self._compute_of(rule)
            if isinstance(module, STATISTICS_NORM):
                self.entries[path] = Entry(layer, kind, size, torch.float32, torch.float32, "always fp32")
                continue
            reason = f"tied to {uses[0].path}" if index else why
            self.entries[path] = Entry(layer, kind, 0 if index else size, stored, compute, reason)
            only_adds_fp8 = FORMATS[self._rules[rule][1]] == (*FORMATS[self._rules[0][1]][:2], True)
            # The parent may use the weight without calling its module.
            if rule and len(uses) == 1 and not only_adds_fp8:
                self.weight_dtypes.setdefault(path, compute)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "*", name)
