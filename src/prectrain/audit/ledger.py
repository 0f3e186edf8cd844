"""A run's findings, each said once."""

from collections.abc import Mapping, Sequence
from typing import Any

from prectrain.audit.findings import Fault, Finding, finding
from prectrain.base.errors import PrectrainError, notice
from prectrain.precision.policy import PrecisionPolicy


class Ledger:
    """Remembers what has been said.

    Attributes:
        layers: those that the findings so far have named, and that the run has not widened by itself.
    """

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.layers: list[str] = []
        self._suspected: list[str] = []  # the layers of the last audit's faults that need a repeat

    def news(self, faults: Sequence[Fault], is_step: bool = False) -> list[Fault]:
        """Return the faults that count, and that the overrides given so far do not cure."""
        counted = [fault for fault in faults if not fault.needs_repeat or fault.site.layer in self._suspected]
        if is_step:
            self._suspected = [fault.site.layer for fault in faults if fault.needs_repeat]
        return [fault for fault in counted if not set(fault.suspects[0]) <= set(self.layers)]

    def add(
        self,
        faults: Sequence[Fault],
        step: int,
        old: PrecisionPolicy,
        new: PrecisionPolicy,
        *,
        applied: bool = False,
        warn: bool = True,
    ) -> None:
        found = [finding(fault, step, old, new, applied) for fault in faults]
        self.findings += found
        if found and old.audit == "raise":
            raise PrectrainError("\n".join([*map(str, found), "To go on regardless, set audit=warn."]))
        for each in found if warn else ():
            notice(f"audit: {each}")

    def state_dict(self) -> dict[str, Any]:
        return {
            "findings": [each.to_dict() for each in self.findings],
            "layers": list(self.layers),
            "suspected": list(self._suspected),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.findings = [Finding.from_dict(each) for each in state["findings"]]
        self.layers, self._suspected = list(state["layers"]), list(state["suspected"])
