"""`audit=widen`: trying wider plans on the model itself, between two steps."""

from collections.abc import Callable, Collection

from prectrain.audit import cure
from prectrain.audit.findings import Fault, faults_of, merged
from prectrain.audit.limits import SEARCH_TOLERANCE
from prectrain.audit.shadowing import Replay, Shadows
from prectrain.precision.plan import Plan
from prectrain.precision.policy import PrecisionPolicy


def widen(
    shadows: Shadows,
    faults: list[Fault],
    called: list[str],
    replay: Replay | None,
    incurable: Collection[str],
    of_all_ranks: Callable[[list[Fault]], list[Fault]],
) -> list[Fault]:
    """Leave the engine under the plan that cures `faults`, or if none does, as it was. Return all faults met."""
    engine, plan = shadows.engine, shadows.engine.plan
    counts_small_gradients = any(fault.needs_repeat for fault in faults)

    def follow(policy: PrecisionPolicy) -> None:
        if policy != engine.plan.policy:
            engine.rebuild(Plan.of(policy, plan.roots, plan.device))

    def attempt(policy: PrecisionPolicy) -> list[Fault]:
        assert replay is not None
        follow(policy)
        damages = shadows.replay(replay, tolerance=SEARCH_TOLERANCE).faults
        found = [fault for fault in faults_of(damages) if counts_small_gradients or not fault.needs_repeat]
        return of_all_ranks([fault for fault in found if not set(fault.suspects[0]) <= set(incurable)])

    if replay is None:
        layers = [name for fault in faults for name in fault.suspects[0]]
        if cure.widened(plan, layers, called) == plan.policy:  # they have been tried
            layers += [name for fault in faults for name in fault.suspects[1]]
        follow(cure.untried(plan, layers, called, faults))
        return faults
    policy = plan.policy
    try:
        search = cure.Search(plan, faults, called, attempt)
        policy = search.policy
    finally:
        follow(policy)
    return merged(search.faults)
