"""From faults to the policy that cures them with the fewest layers in fp32.

A layer is a module's own code and weights: widening one leaves the modules that it calls as they are.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from prectrain.audit.findings import UPDATE, Fault
from prectrain.audit.flow import FP8_OF
from prectrain.base.errors import PrectrainError
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, PrecisionPolicy


def widened(plan: Plan, layers: Collection[str], called: Collection[str]) -> PrecisionPolicy:
    """Return the policy in which `layers` are in fp32 and all else is as in `plan`, in few entries.

    `called` are the modules that ran. The weights of any other are used by its parent, and follow that.
    """
    policy = replace(plan.policy, update="auto") if UPDATE in layers else plan.policy
    bf16 = [name.removeprefix(FP8_OF) for name in layers if name.startswith(FP8_OF)]
    return replace(plan, policy=policy).widened(layers, called, bf16).policy


def untried(plan: Plan, layers: Collection[str], called: Collection[str], faults: Sequence[Fault]) -> PrecisionPolicy:
    """Return the cure that the flow of the error calls for, where no pass can be run to try it."""
    wide = widened(plan, layers, called)
    return _in_bf16(plan, wide, faults) or wide


def _in_bf16(plan: Plan, wide: PrecisionPolicy, faults: Sequence[Fault]) -> PrecisionPolicy | None:
    """Where fp16 lacks the range for every weight that `wide` was to leave it, return the plan's policy in bf16."""
    entries = Plan.of(wide, plan.roots, plan.device).entries.values()
    if not all(fault.is_range for fault in faults) or any(entry.compute in HALF for entry in entries):
        return None
    policy = plan.policy
    layers = {pattern: name.replace("fp16", "bf16") for pattern, name in policy.layers.items()}
    other = replace(policy, name=policy.name.replace("fp16", "bf16"), layers=layers)
    try:
        Plan.of(other, plan.roots, plan.device)
    except PrectrainError:  # the device has no bf16
        return None
    return other if other != policy else None


class Search:
    """Widens the suspects until a pass has no fault, and then takes back what is not needed.

    Attributes:
        faults: those met on the way, since one fault can hide the next.
        layers: those that the result widens.
        policy: the result, which has been tried. If nothing cures the faults, the plan's own.
    """

    def __init__(
        self,
        plan: Plan,
        faults: Sequence[Fault],
        called: Sequence[str],
        attempt: Callable[[PrecisionPolicy], Sequence[Fault]],
    ) -> None:
        """`attempt` runs the pass under a policy, and returns its faults."""
        self._plan, self._called, self._attempt = plan, called, attempt
        self.faults, self.policy = list(faults), plan.policy
        self.layers: list[str] = []
        while faults and (more := self._next(faults)):
            self.layers += more
            faults = attempt(self._policy(self.layers))
            known = {(fault.site, fault.origin) for fault in self.faults}
            self.faults += [fault for fault in faults if (fault.site, fault.origin) not in known]
        if faults:
            self.layers = []
            return
        self._prune()
        if "" in self.layers:  # widening the model's own code takes an entry for each of its submodules
            feeders = [name for fault in self.faults if not fault.origin.layer for name in fault.feeders]
            instead = [name for name in dict.fromkeys([*self.layers, *feeders]) if name]
            if len(instead) == len(self.layers) and not attempt(self._policy(instead)):
                self.layers = instead
        self.policy = self._policy(self.layers)
        if (other := _in_bf16(plan, self.policy, self.faults)) and not attempt(other):
            self.policy, self.layers = other, []

    def _policy(self, layers: Collection[str]) -> PrecisionPolicy:
        return widened(self._plan, layers, self._called)

    def _next(self, faults: Sequence[Fault]) -> list[str]:
        """The likeliest suspects that are not wide yet, then the layers that ran next to them, then all."""
        for rank in range(len(faults[0].suspects)):
            names = dict.fromkeys(name for fault in faults for name in fault.suspects[rank])
            if more := [name for name in names if name not in self.layers]:
                return more
        at = self._called.index(faults[0].site.layer) if faults[0].site.layer in self._called else 0
        near = sorted(range(len(self._called)), key=lambda n: (not self._called[n], abs(n - at + 0.1)))
        rest = [self._called[n] for n in near if self._called[n] not in self.layers]
        return rest[: len(self.layers)]

    def _prune(self) -> None:
        """Take back runs of layers, and then single ones, the likeliest last."""
        size = len(self.layers)
        while size > 1:
            size = max(size // 4, 1)
            for start in reversed(range(0, len(self.layers), size)):
                rest = self.layers[:start] + self.layers[start + size :]
                if rest and not self._attempt(self._policy(rest)):
                    self.layers = rest
