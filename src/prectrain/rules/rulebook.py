"""The rules that a plan needs, in their order."""

from functools import partial

from prectrain.precision.calls import Call, Run
from prectrain.precision.plan import Plan
from prectrain.rules.bounds import Bounds
from prectrain.rules.casts import Casts
from prectrain.rules.fixes import AbortingDevices
from prectrain.rules.kept import Kept
from prectrain.rules.losses import Losses
from prectrain.rules.ranges import Ranges
from prectrain.rules.reporter import Reporter
from prectrain.rules.rule import Stage
from prectrain.rules.teachers import Teachers


class Rulebook:
    def __init__(self, plan: Plan, report: Reporter) -> None:
        self.plan, self.report = plan, report
        self.kept = Kept(plan, report)
        self.teachers = Teachers(plan, report)
        self.bounds = Bounds(plan, report)
        stateless = [kind(plan, report) for kind in (Casts, Losses, Ranges, AbortingDevices)]
        sets = (self.kept, self.teachers, self.bounds, *stateless)
        self.rules = sorted((rule for each in sets for rule in each.rules()), key=lambda rule: rule.stage)

    def chain(self, name: str, marked: bool, last: Run = Call.run) -> Run:
        """Return what runs an operation through its rules. `marked` says that it takes a tensor kept in fp32."""
        run = last
        for rule in reversed(self.rules):
            if name in rule.names or (marked and rule.stage == Stage.KEPT_OPERANDS):
                run = partial(rule.run, run)
        return run
