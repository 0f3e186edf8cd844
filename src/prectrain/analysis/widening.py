"""The search for the fewest layers that have to be in fp32."""

from collections.abc import Collection
from dataclasses import replace

from torch import nn

from prectrain.analysis.faults import Fault, find_fault
from prectrain.analysis.probes import Reference, Tap, Trial
from prectrain.base.modules import dotted
from prectrain.precision.plan import matches
from prectrain.precision.policy import PrecisionPolicy


class Search:
    """Widens around each fault until the step gets past it, and then takes back what is not needed.

    A layer is a module's own code and weights: widening one leaves the modules that it calls as they are.

    Attributes:
        faults: those met on the way, since one fault can hide the next.
        widened: the layers of the result.
        trial: the replay that showed the result to be sound.
    """

    def __init__(self, reference: Reference, trial: Trial, fault: Fault) -> None:
        self.reference, self.policy = reference, trial.plan.policy
        self.roots = {"": reference.trainer.model, **reference.trainer.frozen}
        self.layers = dict.fromkeys(["", *(tap.layer for tap in reference.callers)])
        self.faults: list[Fault] = []
        self.widened: list[str] = []
        self._watched: set[Tap | None] = set()
        self._tried: dict[tuple[int, frozenset[str]], Trial] = {}
        self._count = 1  # most faults show in the first batch, and then the others need only confirm the fix
        first = self._try([])[1] if len(reference.batches) > 1 else None
        if first and first.layer == fault.layer:
            self._mend(first)
        self._count = len(reference.batches)
        self.trial, left = self._try(self.widened) if self.widened else (trial, fault)
        self.cured = left is None or self._mend(left)

    def _mend(self, fault: Fault | None) -> bool:
        while fault and len(self.widened) < len(self.layers):
            fault = self._get_past(fault)
        if fault is None:
            self._prune()
        return fault is None

    def _try(self, widened: list[str]) -> tuple[Trial, Fault | None]:
        key = self._count, frozenset(widened)
        if key not in self._tried:
            self._tried[key] = self.reference.attempt(self._policy_with(widened), self._count)
        return self._tried[key], find_fault(self.reference, self._tried[key], self._watched)

    def _get_past(self, fault: Fault) -> Fault | None:
        if not (self.faults and fault.follows) and all(fault.layer != known.layer for known in self.faults):
            self.faults.append(fault)
        self._watched.add(fault.tap)
        suspects = self._suspects(fault)
        count = max(len(self.widened), 1) if fault.follows else 1  # such a fault may run through many layers
        while True:
            self.trial, left = self._try(self.widened + suspects[:count])
            if left is None or left.position > fault.position or count >= len(suspects):
                self.widened += suspects[:count]
                return left
            count *= 2

    def _suspects(self, fault: Fault) -> list[str]:
        """The culprit, then the layers that ran nearest before it, then those after, and the root last."""
        taps = list(self.reference.callers.items())
        at = fault.position if fault.position < len(taps) else 2 * len(taps) - 1 - fault.position
        order = sorted(range(len(taps)), key=lambda n: at - n if n <= at else 4 * (n - at))
        near = [fault.layer, *(taps[n][0].layer if taps[n][0].side == "out" else taps[n][1] for n in order)]
        names = [name for name in dict.fromkeys([*near, *self.layers]) if name and name in self.layers]
        return [name for name in [*names, ""] if name not in self.widened]

    def _prune(self) -> None:
        """Take back whole classes of layers, then runs of them, then single ones, the likeliest last."""
        for kind in dict.fromkeys(self.reference.kinds[name] for name in reversed(self.widened)):
            self._take_back([name for name in self.widened if self.reference.kinds[name] == kind])
        size = len(self.widened)
        while size > 1:
            size = max(size // 4, 1)
            for start in reversed(range(0, len(self.widened), size)):
                self._take_back(self.widened[start : start + size])

    def _take_back(self, names: list[str]) -> None:
        if rest := [name for name in self.widened if name not in names]:
            trial, fault = self._try(rest)
            if fault is None:
                self.widened, self.trial = rest, trial

    def _policy_with(self, widened: Collection[str]) -> PrecisionPolicy:
        """Return the policy in which `widened` are fp32, and all else is as before, in few entries."""
        rules = [("", self.policy.name), *self.policy.layers.items()]
        if len(widened) == len(self.layers):
            return replace(self.policy, name="fp32", layers={})
        added: dict[str, str] = {}

        def visit(name: str, module: nn.Module | None, rule: int, wide: bool, given: str | None) -> None:
            """`given` is what the nearest new entry above says, which beats every old one."""
            rule = max([rule, *(n for n in range(1, len(rules)) if matches(rules[n][0], name, module))])
            if module is not None and name in self.layers:
                wide = name in widened
            wanted = "fp32" if wide else rules[rule][1]
            if wanted != (given or rules[rule][1]):
                given = added[name] = wanted
            if module is not None:
                for key, _ in module.named_parameters(recurse=False):
                    visit(dotted(name, key), None, rule, wide, given)
                for key, child in module.named_children():
                    visit(dotted(name, key), child, rule, wide, given)

        for name, root in self.roots.items():
            visit(name, root, 0, False, "fp32" if "" in widened else None)
        if "" in widened:  # the root has no name, so it is the default that widens
            return replace(self.policy, name="fp32", layers=added)
        kept = {pattern: name for pattern, name in self.policy.layers.items() if pattern not in added}
        return replace(self.policy, layers=kept | added)
