"""From faults to the policy that cures them with the fewest layers in fp32.

A layer is a module's own code and weights: upcasting one leaves the modules that it calls as they are.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from prectrain.audit.findings import FP8_OF, Fault
from prectrain.base.errors import PrectrainError
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, PrecisionPolicy

Attempt = Callable[[Plan], Sequence[Fault] | None]  # returns a plan's faults, or None if it raises an error

_MOST_TAKEN_BACK = 64  # attempts to do with fewer layers


class Search:
    """Upcasts the suspects until the step has no fault, and then takes back what is not needed.

    Attributes:
        faults: those met on the way, since one fault can hide the next.
        layers: those that the result upcasts.
        policy: the result, which has been tried. If nothing cures the faults, the plan's own.
    """

    def __init__(self, plan: Plan, faults: Sequence[Fault], called: Sequence[str], attempt: Attempt) -> None:
        """`called` are the modules that run. The weights of any other are used by its parent, and follow that."""
        self._plan, self._called, self._attempt = plan, called, attempt
        self.faults, self.policy = list(faults), plan.policy
        self.layers: list[str] = []
        if not faults or (any(fault.needs_no_scale for fault in faults) and self._take_bf16()) or not self._grow():
            return
        self._prune()
        later = self.faults[len(faults) :]  # some are only the first ones again, moved by a layer that was taken back
        self.faults = [*faults, *(fault for fault in later if set(fault.suspects) & set(self.layers))]
        cured = self._widened(self.layers)
        if any(entry.compute in HALF for entry in cured.entries.values()) or not self._take_bf16():
            self.policy = cured.policy

    def _widened(self, layers: Collection[str]) -> Plan:
        bf16 = [name.removeprefix(FP8_OF) for name in layers if name.startswith(FP8_OF)]
        return self._plan.widened(layers, self._called, bf16)

    def _cures(self, plan: Plan) -> bool:
        return self._attempt(plan) == []

    def _grow(self) -> bool:
        faults: Sequence[Fault] = self.faults
        while more := self._next(faults):
            self.layers += more
            if (left := self._attempt(self._widened(self.layers))) == []:
                return True
            faults = left or faults
            self.faults += faults
        self.layers, self.faults = [], list(faults)
        return False

    def _next(self, faults: Sequence[Fault]) -> list[str]:
        """Return the suspects that are not upcast yet, or else as many more layers again, the nearest first.

        The model's own code comes last, as upcasting that takes an entry for each of its submodules.
        """
        suspects = dict.fromkeys(name for fault in faults for name in fault.suspects if name not in self.layers)
        if suspects:
            return [name for name in suspects if name] or [""]
        layer = faults[0].origin.layer
        at = self._called.index(layer) if layer in self._called else 0
        near = sorted(range(len(self._called)), key=lambda n: (not self._called[n], abs(n - at + 0.1)))
        names = [self._called[n] for n in near]
        names = [FP8_OF + name for name in names if name in self._plan.fp8_layers] + names + [""]
        return [name for name in dict.fromkeys(names) if name not in self.layers][: len(self.layers) or 1]

    def _prune(self) -> None:
        """Take back runs of layers, and then single ones, the likeliest last."""
        size, attempts = len(self.layers), 0
        while size > 1:
            size = max(size // 4, 1)
            for start in reversed(range(0, len(self.layers), size)):
                rest, attempts = self.layers[:start] + self.layers[start + size :], attempts + 1
                if rest and attempts <= _MOST_TAKEN_BACK and self._cures(self._widened(rest)):
                    self.layers = rest

    def _take_bf16(self) -> bool:
        """Where no weight can stay in fp16, try bf16, which has fp32's range and needs no loss scale."""
        policy = self._plan.policy
        layers = {pattern: name.replace("fp16", "bf16") for pattern, name in policy.layers.items()}
        other: PrecisionPolicy = replace(policy, name=policy.name.replace("fp16", "bf16"), layers=layers)
        try:
            plan = self._plan.under(other)
        except PrectrainError:  # the device has no bf16
            return False
        if other != policy and self._cures(plan):
            self.policy, self.layers = other, []
        return self.policy != policy
