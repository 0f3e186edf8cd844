"""Replaying batches on a copy under the audit's shadow."""

import math
from typing import Any

from prectrain.analysis.probes import Probes
from prectrain.analysis.twin import Twin, finite
from prectrain.audit import tracing
from prectrain.audit.findings import Fault, faults_of
from prectrain.audit.limits import SEARCH_TOLERANCE
from prectrain.audit.sites import Site
from prectrain.audit.store import is_out_of_memory
from prectrain.base.errors import PrectrainError
from prectrain.base.tensors import is_finite
from prectrain.precision.policy import PrecisionPolicy
from prectrain.trainer import Trainer

RAISES = "raises an error"


def check_fp32(trainer: Trainer, batches: list[Any]) -> list[str]:
    """Refuse batches that fail in fp32 too. Return the modules that run."""
    twin, called = Twin(trainer, PrecisionPolicy(repair=trainer.policy.repair)), []
    for batch in batches:
        shadow = twin.shadow(trace=True)
        if not _is_sound(twin, twin.replay(batch, shadow=shadow)):
            cause = shadow.non_finite
            where = tracing.input_fault(batch, twin.plan) or (cause and tracing.located(cause, twin.modules))
            raise PrectrainError(
                f"These batches give NaN or infinity in fp32 too, so precision is not the cause. {where or ''} "
                "Check the data and the weights, and guard any division, log or root at zero."
            )
        called += shadow.locator.called
    return list(dict.fromkeys(called))


def attempt(trainer: Trainer, policy: PrecisionPolicy, batches: list[Any], scale: float | None = None) -> list[Fault]:
    """Return the faults of the first batch that has any."""
    twin = Twin(trainer, policy)
    twin.scale = scale or twin.scale
    for batch in batches:
        shadow = twin.shadow(trace=True, tolerance=SEARCH_TOLERANCE)
        try:
            result = twin.replay(batch, shadow=shadow)
        except Exception as error:  # fp32 ran, so precision is the cause
            if is_out_of_memory(error):
                raise
            message = str(error).partition("\n")[0].rstrip(".")
            return [_fault_at(shadow.locator.site_of(error), f"{RAISES}: {message}")]
        if shadow.failure:
            raise PrectrainError(f"The fp32 shadow of these batches {shadow.failure}. Try smaller ones.")
        if faults := faults_of(shadow.faults):
            return faults
        if lower := twin.lower_scale(batch, result):
            del twin  # the search for a scale has moved its buffers and generators on
            return attempt(trainer, policy, batches, lower)
        if not _is_sound(twin, result) and (cause := shadow.non_finite):
            return [_fault_at(cause.value.site, "is NaN or infinite where fp32 is finite")]
    return []


def probe(trainer: Trainer, batches: list[Any], scale: float) -> Probes:
    """Measure each layer under the trainer's policy. A fault's error is left to spread, as it does in a run."""
    twin, probes = Twin(trainer, trainer.policy), Probes()
    twin.scale = scale
    for batch in batches:
        shadow = twin.shadow(restart=False)
        with probes.attached(twin.modules, shadow):
            twin.replay(batch, shadow=shadow)
    return probes


def _fault_at(site: Site, what: str) -> Fault:
    return Fault(site, site, what, math.inf, [[site.layer], []], is_range=True)


def _is_sound(twin: Twin, result: Any) -> bool:
    return finite(result) and all(map(is_finite, twin.gradients().values()))
