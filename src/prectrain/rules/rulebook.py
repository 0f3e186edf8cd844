"""Which rules a plan needs, in which order, and what they remember."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from prectrain.base.modules import dotted
from prectrain.precision import rules
from prectrain.precision.calls import Call, Rule, Run, with_in_place
from prectrain.precision.plan import Plan
from prectrain.precision.policy import FORMATS
from prectrain.rules import bounds, fixes, frozen, losses, overflow, ranges
from prectrain.rules.held import Held
from prectrain.rules.reporter import Reporter
from prectrain.rules.wide import Wide


class Rulebook:
    def __init__(self, plan: Plan, report: Reporter) -> None:
        self.report = report
        self.repairs = plan.policy.repair != "none"
        self.may_hold = self.repairs and bool(plan.halves)
        self.held = Held(report)
        self.overflows = overflow.Overflows(report, plan.device)
        self.frozen = frozen.FrozenWrites(plan.roots if self.may_hold else {}, report)
        self.bounds = bounds.BoundsGuard(report, plan.device)
        self.checks_overflow = self.repairs and torch.float16 in plan.halves
        self._outer = [Rule(overflow.OVERFLOWING, self.overflows.run)] if self.checks_overflow else []
        self._inner = list(self._rules(plan))

    def _rules(self, plan: Plan) -> Iterator[Rule]:
        """Yield the rules in the order in which they see a call."""
        report, device = self.report, plan.device.type

        def rule(names: Iterable[str], run: Any, *state: Any) -> Rule:
            return Rule(frozenset(names), partial(run, *state) if state else run)

        if self.frozen.params:
            yield rule(frozen.WRITES, self.frozen.run)
        yield rule(with_in_place(plan.policy.fp32_ops), rules.run_in_fp32)
        if weights := _planned_weights(plan):
            yield rule(set(rules.WITH_WEIGHTS) - set(plan.policy.fp32_ops), rules.run_with_weight, weights)
        yield rule(losses.PARAMETERS, losses.run_loss, report if self.repairs else None)
        if self.repairs:
            yield rule((*bounds.GUARDED, *losses.PARAMETERS), self.bounds.run)
        if plan.halves:
            yield rule(rules.ALWAYS_FP32, rules.run_in_fp32)
            yield rule(rules.NORMS, rules.run_norm)
            yield rule(rules.RECURRENT, rules.run_recurrent, plan.emulated)
            yield rule(rules.UNCAST, rules.run_uncast)
        if self.checks_overflow:
            yield rule(ranges.WITH_MASKS, ranges.hold_masks, report)
            yield rule(ranges.DIRECTIONS, ranges.hold_zero_vectors, report)
        if self.may_hold:
            wide = Wide(self.held, plan.halves)
            yield rule(with_in_place(ranges.WITH_CONSTANTS), ranges.hold_constants, report)
            yield rule(ranges.TO_COMPLEX, ranges.widen_for_complex, report)
            yield from wide.rules()
            if device == "cpu" and not report.strict:
                yield rule((*rules.CUDA_FP32_LIST, *rules.UNLISTED_TOTALS), wide.follow_listed)
        if FORMATS[plan.policy.name].stored == torch.bfloat16:
            yield rule(rules.LEAN, rules.run_lean)
        if plan.halves:
            yield rule((*rules.UNLISTED_TOTALS, *(() if device == "cuda" else rules.CUDA_FP32_LIST)), rules.run_listed)
        if device not in ("cpu", "cuda"):
            yield rule(fixes.ABORTING, fixes.compare_dtypes)

    def chain(self, name: str, marked: bool) -> Run:
        """Return what runs an operation through its rules. `marked` says that it takes a held tensor."""
        run: Run = Call.run
        for rule in reversed(self._inner):
            run = partial(rule.run, run) if name in rule.names else run
        run = partial(self.held.run, run) if marked else run
        for rule in self._outer:  # narrowing a held tensor may be what overflows
            run = partial(rule.run, run) if name in rule.names else run
        return run

    def start_pass(self, training: bool) -> None:
        """Put into force what earlier passes found."""
        self.held.start_pass()
        if self.checks_overflow:
            self.overflows.start_pass(training)
        if self.frozen.params:
            self.frozen.start_pass(training)

    def state_dict(self) -> dict[str, Any]:
        return {"overflows": self.overflows.state_dict(), "frozen": self.frozen.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.overflows.load_state_dict(state.get("overflows", {}))
        self.frozen.load_state_dict(state.get("frozen", {}))


def _planned_weights(plan: Plan) -> dict[int, torch.dtype]:
    return {
        id(param): plan.weight_dtypes[dotted(prefix, name)]
        for prefix, root in plan.roots.items()
        for name, param in root.named_parameters()
        if dotted(prefix, name) in plan.weight_dtypes
    }
