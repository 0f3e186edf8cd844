"""Converting the user's modules for a run: freezing, moving and casting them, and choosing a strategy.

These are the only changes that outlast a pass. What a plan does to the calls of modules is in `passes.context`.
"""

from collections.abc import Iterable, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from prectrain.base import torch_internals
from prectrain.base.device import held_dtype, pack_rnn_weights
from prectrain.base.errors import PrectrainError, warn
from prectrain.base.modules import extent, named_parameters, overlapping, storage_of
from prectrain.base.tensors import is_castable
from prectrain.optim.weights import LOSS, Weights
from prectrain.parallel.replicated import Replicated, initialise_alike
from prectrain.parallel.strategy import Strategy
from prectrain.parallel.world import World
from prectrain.passes.settings import Settings
from prectrain.precision import fp8, originals
from prectrain.precision.plan import STATISTICS_NORM, Plan
from prectrain.precision.policy import HALF, dtype_name


def trained_modules(settings: Settings) -> dict[str, nn.Module]:
    return {"": settings.model} | ({LOSS: settings.loss_fn} if isinstance(settings.loss_fn, nn.Module) else {})


def freeze(settings: Settings) -> None:
    for module in settings.frozen.values():
        if set(module.parameters()) & set(settings.model.parameters()):
            raise PrectrainError("A frozen module shares parameters with the model. Freeze a copy.deepcopy.")
        module.requires_grad_(False).eval()


def convert(
    plan: Plan, trained: Mapping[str, nn.Module], trains: bool, world: World | None = None
) -> dict[str, Tensor]:
    """Move and cast every module as `plan` says, before any is sharded or given to an optimizer.

    Return, by name, the unrounded values of the trainable weights that are now in half precision, for an optimizer
    to start from. Those of frozen weights, and of all unless the run `trains`, go to `originals`.

    Args:
        world: given for a run's first conversion, in which every rank takes rank 0's weights.
    """
    modules = {**plan.roots, **trained}
    params = named_parameters(modules)
    # The plan does not list a loss's own parameters, which are in fp32.
    dtypes: dict[Tensor, torch.dtype] = {param: torch.float32 for param in params.values() if is_castable(param)}
    dtypes |= {params[name]: entry.stored for name, entry in plan.entries.items() if name in params}
    if world is not None:
        _warn_of_casts(params, dtypes)
        _copy_from_main(trained.values(), plan.device, world)
        initialise_alike(trained.values(), plan.device, world)
    half = {name: p for name, p in params.items() if dtypes.get(p) in HALF and not nn.parameter.is_lazy(p)}
    unrounded = {name: _best_value(p).detach() for name, p in half.items() if trains and p.requires_grad}
    rounded = {name: p for name, p in half.items() if p.dtype not in HALF or originals.was_rounded(p)}
    untrained = {p: originals.record_of(p) for name, p in rounded.items() if name not in unrounded}
    changing = [p for p in untrained if p.dtype != dtypes[p] and storage_of(p) is not None]
    records = untrained | originals.write(changing, _best_value)
    _place(modules, dtypes, plan.device)
    for name, param in named_parameters(modules).items():  # a move between unlike backends makes new ones
        if name in rounded:
            originals.attach(param, records.get(rounded[name]))
    return unrounded


def keep_originals(weights: Weights) -> None:
    """Let the user's fp32 values outlive a Trainer that has an optimizer, but is only used to evaluate."""
    params = [p for p in dict.fromkeys(weights.params.values()) if originals.was_rounded(p) and not originals.has(p)]
    for param, record in originals.write(params, weights.precise).items():
        originals.attach(param, record)


def _best_value(tensor: Tensor) -> Tensor:
    original = originals.of(tensor)
    return tensor if original is None else original


def _warn_of_casts(params: Mapping[str, Tensor], dtypes: Mapping[Tensor, torch.dtype]) -> None:
    odd = [name for name, p in params.items() if p.dtype not in (torch.float32, dtypes.get(p, p.dtype))]
    if odd := [name for name in odd if not originals.has(params[name])]:
        old, new = params[odd[0]].dtype, dtypes[params[odd[0]]]
        warn(
            f"{len(odd)} parameters arrived in a dtype that the policy does not store, and were cast: "
            f"{odd[0]!r} from {dtype_name(old)} to {dtype_name(new)}, for one. Set precision= to choose the dtype."
        )


@torch.no_grad()
def _copy_from_main(modules: Iterable[nn.Module], device: torch.device, world: World) -> None:
    """One tensor at a time, as the model may fit on the device only once it is cast."""
    tensors = (tensor for module in modules for tensor in chain(module.parameters(), module.buffers()))
    for tensor in dict.fromkeys(tensors if world.size > 1 else ()):
        if not nn.parameter.is_lazy(tensor):
            there = tensor.to(device)
            world.copy_from_main([there])
            if there is not tensor:
                tensor.copy_(there)


def _place(modules: Mapping[str, nn.Module], dtypes: dict[Tensor, torch.dtype], device: torch.device) -> None:
    """Put `modules` on `device`, with each parameter in its entry of `dtypes`, and no buffer in half precision."""
    owners = list(dict.fromkeys(owner for module in modules.values() for owner in module.modules()))
    slots = [(owner, key, p) for owner in owners for key, p in owner.named_parameters("", False, False)]
    buffers = [(owner, buffer) for owner in owners for buffer in owner.buffers(recurse=False)]
    for owner, buffer in buffers:
        if buffer.dtype in HALF or (isinstance(owner, STATISTICS_NORM) and buffer.is_floating_point()):
            dtypes[buffer] = torch.float32

    def dtype_of(tensor: Tensor) -> torch.dtype:
        return dtypes.get(tensor, held_dtype(tensor.dtype, device))

    def converted(tensor: Tensor) -> Tensor:
        if tensor not in done:
            dtype = dtype_of(tensor)
            done[tensor] = (tensor if tensor.dtype == dtype else _best_value(tensor)).to(dtype).to(device)
        if not isinstance(tensor, nn.Parameter):
            return done[tensor]  # two modules may hold one buffer
        result = done.pop(tensor)
        return result if storage_of(result) is None else result.detach()  # without a watched teacher's class

    # Tensors that share memory become views of one converted tensor. A plain attribute follows what it is a view of.
    registered = {*(param for *_, param in slots), *(buffer for _, buffer in buffers)}
    attributes = [(o, key, t) for o in owners for key, t in vars(o).items() if isinstance(t, Tensor) and t.is_leaf]
    done: dict[Tensor, Tensor] = {}
    for group in overlapping([*registered, *(tensor for *_, tensor in attributes)]):
        if planned := [dtype_of(tensor) for tensor in group if tensor in registered]:
            done |= _shared_views(group, min(planned, key=lambda dtype: dtype.itemsize), device)
    for module in modules.values():
        module.zero_grad()
        torch_internals.convert_tensors(module, converted)
    for owner, key, tensor in attributes:
        vars(owner)[key] = done.get(tensor, tensor)
    first: dict[Tensor, Tensor] = {}
    for owner, key, param in slots:  # a move between unlike backends makes new parameters, and so unties them
        if first.setdefault(param, getattr(owner, key)) is not getattr(owner, key):
            setattr(owner, key, first[param])
    for rnn in owners:
        weights = torch_internals.rnn_weights(rnn) if isinstance(rnn, nn.RNNBase) else []
        if isinstance(rnn, nn.RNNBase) and {getattr(weight, "dtype", None) for weight in weights} == {torch.bfloat16}:
            pack_rnn_weights(weights, rnn.mode, rnn.num_layers, rnn.bidirectional)


def _shared_views(group: list[Tensor], dtype: torch.dtype, device: torch.device) -> dict[Tensor, Tensor]:
    if (group[0].dtype, group[0].device) == (dtype, device):
        return {}
    start, stop = extent(group[0]).start, max(extent(tensor).stop for tensor in group)
    memory = group[0].detach().as_strided((stop - start,), (1,), start).to(dtype).to(device)
    return {t: memory.as_strided(t.shape, t.stride(), extent(t).start - start).detach() for t in group}


def advise_on_fp8(plan: Plan, compiled: bool) -> None:
    if plan.asks_for_fp8 and not plan.fp8_layers:
        warn(
            "no layer of this model gains from fp8, so it runs in bf16. trainer.plan says why for each. To force a "
            "linear layer whose sizes are multiples of 16, name it in layers."
        )
    elif plan.fp8_layers and not (compiled and fp8.is_native(plan.device)):
        here = "" if fp8.is_native(plan.device) else f", on a GPU that has it. On {plan.device.type} it is emulated"
        warn(f"fp8 is faster than bf16 only with compile=True{here}.")


def strategy_for(name: str, plan: Plan, world: World) -> Strategy:
    if world.size == 1:
        if name != "auto":
            warn(f"strategy={name} has only one process to work with. Start several with torchrun.")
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
            warn(
                f"{len(norms)} frozen BatchNorm layers stay in eval mode, so that their statistics stand still. "
                "To update those, call model.train() before fit."
            )
    for module in frozen:
        module.eval()


def _is_frozen_norm(module: nn.Module) -> bool:
    is_frozen = isinstance(module, STATISTICS_NORM) and module.affine and not module.weight.requires_grad
    return is_frozen and not module.training
