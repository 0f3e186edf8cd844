"""A diagnosis's figures for each layer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from prectrain.analysis.comparison import Stats
from prectrain.analysis.probes import Probes
from prectrain.audit.findings import percent
from prectrain.precision.plan import Plan

HARMLESS = 0.04  # a relative error that is not worth a mention
_COLUMNS = ("layer", "type", "activation error", "gradient error", "headroom", "underflow", "lost updates", "")


@dataclass(frozen=True)
class Layer:
    """One module under the trainer's policy. Errors are relative to fp32's norm; None is "does not apply".

    Attributes:
        role: "cause", "inherits", or "" where there is no fault to have a part in.
        gradient_error: of its weights' gradients, or if it has none, of the gradient at its output.
        headroom: how many times its largest output fits into the dtype that holds it. Below 1 it overflows.
        underflow: the share of gradient elements that become zero, at its weights or output if that is more.
        lost_updates: the share of the next step's updates that plain rounding to its stored dtype would lose.
        activations: the first percentile and the maximum of its outputs' magnitudes, in fp32.
        gradients: the same of its gradients, times the loss scale.
    """

    name: str
    kind: str
    role: str
    activation_error: float | None
    gradient_error: float | None
    headroom: float | None
    underflow: float | None
    lost_updates: float | None
    activations: tuple[float, float] | None
    gradients: tuple[float, float] | None


def table(layers: Iterable[Layer]) -> list[list[str]]:
    rows = [list(_COLUMNS)]
    for layer in layers:
        errors = map(percent, (layer.activation_error, layer.gradient_error))
        headroom = "-" if layer.headroom is None else f"{layer.headroom:.3g}x"
        shares = map(percent, (layer.underflow, layer.lost_updates))
        rows.append([layer.name or "(model)", layer.kind, *errors, headroom, *shares, layer.role])
    return rows


def layers_of(
    plan: Plan,
    names: list[str],
    probes: Probes,
    gradients: dict[str, Stats],
    causes: dict[str, str],
    lost: dict[str, float],
) -> dict[str, Layer]:
    kinds = {
        name: type(m).__name__ for prefix, root in plan.roots.items() for name, m in root.named_modules(prefix=prefix)
    }
    by_layer: dict[str, Stats] = defaultdict(Stats)  # a bias before a norm has a gradient of pure noise
    for name, stats in gradients.items():
        by_layer[name.rpartition(".")[0]] += stats
    layers = {}
    for name in dict.fromkeys([*probes.outputs, *by_layer, *names]):
        output = probes.outputs.get(name)
        grads = [table[name] for table in (by_layer, probes.gradients) if name in table]
        errors = output.error if output else None, grads[0].error if grads else None
        inherits = causes and max(error or 0 for error in errors) > HARMLESS
        layers[name] = Layer(
            name,
            kinds.get(name, "loss"),
            "cause" if name in causes else "inherits" if inherits else "",
            *errors,
            output.limit / output.largest if output and output.largest else None,
            max((each.flushed / each.nonzero for each in grads if each.nonzero), default=None),
            lost.get(name),
            _span(output or Stats()),
            _span(sum(grads, Stats())),
        )
    return layers


def _span(stats: Stats) -> tuple[float, float] | None:
    return (stats.smallest, stats.largest) if stats.smallest <= stats.largest else None
