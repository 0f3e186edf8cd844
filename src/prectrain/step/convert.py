"""Getting the user's modules ready to train: freezing, placing and choosing a strategy."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, notice
from prectrain.base.modules import dotted
from prectrain.optim.weights import LOSS
from prectrain.parallel.replicated import Replicated
from prectrain.parallel.strategy import Strategy
from prectrain.parallel.world import World
from prectrain.passes.settings import Settings
from prectrain.precision import fp8
from prectrain.precision.placement import place
from prectrain.precision.plan import STATISTICS_NORM, Plan
from prectrain.precision.policy import HALF


def trained_modules(settings: Settings) -> dict[str, nn.Module]:
    return {"": settings.model} | ({LOSS: settings.loss_fn} if isinstance(settings.loss_fn, nn.Module) else {})


def freeze(settings: Settings) -> None:
    for module in settings.frozen.values():
        if set(module.parameters()) & set(settings.model.parameters()):
            raise PrectrainError("A frozen module shares parameters with the model. Freeze a copy.deepcopy.")
        module.requires_grad_(False).eval()


def to_be_rounded(plan: Plan) -> dict[str, Tensor]:
    """The trainable weights that the plan stores in half precision, as they are now."""
    return {
        name: param.detach()
        for name, param in plan.roots[""].named_parameters()
        if param.requires_grad and not nn.parameter.is_lazy(param)
        if name in plan.entries and plan.entries[name].stored in HALF
    }


def place_all(plan: Plan, trained: Mapping[str, nn.Module], quiet: bool = False) -> None:
    modules = {**plan.roots, **trained}
    # The loss goes first, so that where it refers to a part of the model, the plan has the last word.
    for prefix in sorted(modules, key=lambda prefix: prefix != LOSS):
        names = (name for name, _ in modules[prefix].named_parameters(remove_duplicate=False))
        stored = {name: entry.stored for name in names if (entry := plan.entries.get(dotted(prefix, name)))}
        place(modules[prefix], stored, plan.device, quiet)


def advise_on_fp8(plan: Plan, compiled: bool) -> None:
    if plan.asks_for_fp8 and not plan.fp8_layers:
        notice(
            "no layer of this model gains from fp8, so it runs in bf16. trainer.plan says why for each. To force a "
            "linear layer whose sizes are multiples of 16, name it in layers."
        )
    elif plan.fp8_layers and not (compiled and fp8.is_native(plan.device)):
        here = "" if fp8.is_native(plan.device) else f", on a GPU that has it. On {plan.device.type} it is emulated"
        notice(f"fp8 is faster than bf16 only with compile=True{here}.")


def strategy_for(name: str, plan: Plan, world: World) -> Strategy:
    if world.size == 1:
        if name != "auto":
            notice(f"strategy={name} has only one process to work with. Start several with torchrun.")
        return Strategy(world)
    if name != "fsdp":
        return Replicated(world)
    from prectrain.parallel.sharded import Sharded  # importing FSDP takes a second

    return Sharded(plan.roots[""], plan, world)


def train_mode(model: nn.Module, frozen: Iterable[nn.Module]) -> None:
    if not model.training:  # otherwise, modules that the user has put in eval mode stay so
        norms = [module for module in model.modules() if _is_frozen_norm(module)]
        model.train()
        for module in norms:
            module.eval()
        if norms:
            notice(
                f"{len(norms)} frozen BatchNorm layers stay in eval mode, so that their statistics stand still. "
                "To update those, call model.train() before fit."
            )
    for module in frozen:
        module.eval()


def _is_frozen_norm(module: nn.Module) -> bool:
    is_frozen = isinstance(module, STATISTICS_NORM) and module.affine and not module.weight.requires_grad
    return is_frozen and not module.training
