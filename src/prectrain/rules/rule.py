"""Declaring a rule: the operations that it sees, the plans that need it, and its place among the others.

`torch.compile` traces the rules, so they keep to plain loops, lists and dicts.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum, auto
from types import MethodType
from typing import NamedTuple, TypeVar

import torch

from prectrain.precision.calls import Call, Run
from prectrain.precision.plan import Plan
from prectrain.rules.reporter import Reporter

Body = TypeVar("Body", bound=Callable[..., object])
Condition = Callable[[Plan], bool]


class Stage(IntEnum):
    """The order in which rules see a call. Within a stage, it is the order of their definitions."""

    KEPT_OPERANDS = auto()
    WRITES = auto()
    OVERRIDES = auto()
    LOSS = auto()
    BOUNDS = auto()
    UPCAST = auto()
    RANGE = auto()
    KEPT_RESULTS = auto()
    FP32_LIST = auto()
    DEVICE = auto()


class Rule(NamedTuple):
    names: frozenset[str]
    stage: Stage
    by_value: bool
    run: Callable[[Run, Call], object]


def always(plan: Plan) -> bool:
    return True


def uses_half(plan: Plan) -> bool:
    return bool(plan.halves)


def repairs(plan: Plan) -> bool:
    return plan.policy.repair != "none"


def repairs_half(plan: Plan) -> bool:
    return repairs(plan) and uses_half(plan)


def repairs_fp16(plan: Plan) -> bool:
    return repairs(plan) and torch.float16 in plan.halves


def rule(
    *names: str | Callable[[Plan], Iterable[str]], when: Condition, stage: Stage, by_value: bool = False
) -> Callable[[Body], Body]:
    """Declare a method of a `RuleSet` as a rule. It takes `run_next`, which applies the later rules, and the call.

    Args:
        names: the operations, as `op_name` gives them, or a function from the plan to them.
        by_value: whether it goes by the values in a half-precision call, and so may act on a later step only.
    """

    def declare(body: Body) -> Body:
        vars(body)["declared"] = names, when, stage, by_value
        return body

    return declare


class RuleSet:
    """Rules that belong together, with what they remember."""

    def __init__(self, plan: Plan, report: Reporter) -> None:
        self.plan, self.report = plan, report

    def rules(self) -> Iterator[Rule]:
        """Yield the rules that the plan needs."""
        for body in vars(type(self)).values():
            if hasattr(body, "declared"):
                names, when, stage, by_value = body.declared
                if when(self.plan):
                    groups = [[each] if isinstance(each, str) else each(self.plan) for each in names]
                    yield Rule(frozenset().union(*groups), stage, by_value, MethodType(body, self))
