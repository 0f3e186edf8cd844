"""The patterns of a policy's `layers`: matching them, and writing those that put given layers in fp32."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import nn

from prectrain.base.modules import dotted, is_stock
from prectrain.precision.policy import PrecisionPolicy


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

    def visit(name: str, module: nn.Module | None, rule: int, wide: bool, given: str | None) -> None:
        """`given` is what the nearest new entry above says, which beats every old one."""
        rule = max([rule, *(n for n in range(1, len(rules)) if matches(rules[n][0], name, module))])
        if module is not None and (name in layers or (name in apart and _has_work(module))):
            wide = name in layers
        wanted = "fp32" if wide else rules[rule][1]
        layer = name if module is not None else name.rpartition(".")[0]
        if wanted.startswith("fp8") and (layer in bf16 or (given and layer not in fp8_layers)):
            wanted = wanted.replace("fp8", "bf16")  # an entry would force fp8 on what the plan has passed over
        if wanted != (given or rules[rule][1]):
            given = added[name] = wanted
        if module is not None:
            for key, _ in module.named_parameters(recurse=False):
                visit(dotted(name, key), None, rule, wide, given)
            for key, child in module.named_children():
                visit(dotted(name, key), child, rule, wide, given)

    for name, root in roots.items():
        visit(name, root, 0, False, "fp32" if "" in layers else None)
    if "" in layers:  # the model has no name, so it is the default that becomes fp32
        return replace(policy, name="fp32", layers=added)
    kept = {pattern: name for pattern, name in policy.layers.items() if pattern not in added}
    return replace(policy, layers=kept | added)


def _has_work(module: nn.Module) -> bool:
    """An activation or a dropout follows its input's dtype, so no entry has to keep it in half precision."""
    return not is_stock(module) or next(module.parameters(), None) is not None
