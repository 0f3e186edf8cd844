"""FSDP2, set up from a plan.

One FSDP unit takes one dtype. So the parameters that the plan treats like most of the model are sharded,
and the exceptions, such as BatchNorm or a layer kept in fp32, stay whole on every rank and are averaged as
under ddp. Optimizers see each rank's shard as an ordinary tensor.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.modules import entry_modules
from prectrain.base.tensors import whole
from prectrain.base.torch_internals import fsdp_group, fsdp_hooks, make_fsdp_root
from prectrain.base.types import Batch, StepMethod
from prectrain.parallel.replicated import Replicated
from prectrain.parallel.strategy import Backward
from prectrain.parallel.units import Traces, Unit, silenced
from prectrain.parallel.world import World
from prectrain.precision.plan import Plan

_PRODUCTS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
_LISTS = (nn.ModuleList, nn.Sequential)
_SMALL = 2**22  # parameters of a block that is not worth several collectives


class Sharded(Replicated):
    """Shards `model` in place."""

    def __init__(self, model: nn.Module, plan: Plan, world: World) -> None:
        super().__init__(world)
        if lazy := [name for name, param in model.named_parameters() if nn.parameter.is_lazy(param)]:
            raise PrectrainError(
                f"{lazy[0]!r} is lazy, and fsdp cannot shard a weight that has no shape. Run one batch through the "
                f"model before the Trainer at {user_line()} is made, or use ddp."
            )
        self.overlap = False  # an early all-reduce would race with FSDP's for the network
        self._model = model
        self._shard(plan)

    def _shard(self, plan: Plan) -> None:
        model, world = self._model, self.world
        self._traces = Traces(model)
        self.units: list[Unit] = []
        self._sharded: list[nn.Module] = []  # also those that are left with no parameter of their own
        mesh = DeviceMesh.from_group(world.link.device, plan.device.type)
        formats = _formats(model, plan)
        uses = _uses(model)
        sizes: Counter[tuple[torch.dtype, torch.dtype]] = Counter()
        for param, form in formats.items():
            sizes[form] += param.numel()
        main = max(sizes, key=sizes.__getitem__, default=(torch.float32, torch.float32))
        tops = list(entry_modules([model]))
        inside = Counter(param for top in tops for param in top.parameters())
        replicated = {p for p in model.parameters() if formats.get(p) != main or inside[p] != 1}
        precision = MixedPrecisionPolicy(main[1], reduce_dtype=torch.float32, cast_forward_inputs=False)
        names = {module: repr(name) if name else "the model" for name, module in model.named_modules()}
        for top in tops:
            largest = max(_size(top) // 8, _SMALL)
            blocks = list(_blocks(top, largest, uses))
            taken: set[nn.Module] = set()
            for module in dict.fromkeys([*reversed(blocks), top]):
                if module is top or any(p in formats and p not in replicated for p in module.parameters()):
                    fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=replicated)
                    parts = [m for m in module.modules() if m not in taken and m is not module and _is_sharded(m)]
                    taken.update(module.modules())
                    self._sharded.append(module)
                    if fsdp_group(module) is not None:
                        self.units.append(Unit(module, names[module], parts, world))
            make_fsdp_root(top)
        self._traces.collect()
        self._roots = [unit for unit in self.units if unit.module in tops]
        named = model.named_parameters(remove_duplicate=False)
        sharded: dict[str, Any] = {name: param for name, param in named if isinstance(param, DTensor)}
        shards = {id(p): nn.Parameter(p.detach().to_local(), p.requires_grad) for p in sharded.values()}
        self.shards = {name: shards[id(param)] for name, param in sharded.items()}
        self.global_of = {self.shards[name]: param for name, param in sharded.items()}

    def gathering(self, method: StepMethod) -> StepMethod:
        def gathered(batch: Batch) -> Any:
            for unit in self._roots:
                unit.open()
            try:
                return method(batch)
            except RuntimeError as error:
                if "DTensor" not in str(error):
                    raise
                raise PrectrainError(
                    f"The code at {user_line(error)} computes with a weight that is sharded there. Under fsdp, the "
                    "weights in a child of a ModuleList or Sequential are whole only once it, or a module in it, "
                    "is called. Move the computation into its forward, use the optimizer's weight_decay for a "
                    "penalty, or use ddp."
                ) from error

        return gathered

    def backward(self, run: Backward, inputs: Sequence[Tensor] | None, last: bool, overlap: bool) -> None:
        for unit in self.units:
            unit.before_backward(last or self.optimizers > 1)  # FSDP's sums cannot be told apart by optimizer
        # FSDP's hooks need the whole backward pass, so what it adds outside `inputs` is dropped afterwards.
        kept = {param: param.grad for param in set(self.params()) - set(inputs)} if inputs else {}
        for param in kept:
            param.grad = None
        run(None)
        for unit in self.units:
            unit.after_backward()
        self._collect_gradients(set(inputs) if inputs else None)
        for param, grad in kept.items():
            param.grad = grad

    def all_reduce(self, before_step_of: str | None = None) -> None:
        for unit in self.units:  # what was gathered since the backward pass would be stale after the update
            unit.reshard()
        super().all_reduce(before_step_of)

    def total_norms(self, norms: Tensor, params: Collection[Tensor]) -> Tensor:
        squares = norms.square()
        self.world.average([squares])
        parts = [self.world.size if param in self.global_of else 1 for param in params]
        return (squares * torch.tensor(parts).to(squares.device, non_blocking=True)).sqrt()

    @contextmanager
    def suspended(self, precise: Callable[[Tensor], Tensor]) -> Iterator[Mapping[Tensor, Tensor]]:
        self.release()
        hooks = [hook for module in self._sharded for hook in fsdp_hooks(module)]
        with silenced([*hooks, *(hook for unit in self.units for hook in unit.hooks)]):
            yield {param: whole(self.spread(precise(shard), shard)).cpu() for shard, param in self.global_of.items()}

    @contextmanager
    def resharding(self, plan: Plan) -> Iterator[None]:
        self.release()
        self._traces.remove()
        gathered = {p: nn.Parameter(p.detach().full_tensor(), p.requires_grad) for p in self.global_of.values()}
        for module in self._model.modules():
            for key, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, key, gathered.get(param, param))
        del gathered
        self._buckets, self._reduced = [], {}
        yield
        self._shard(plan)

    def abandon_step(self) -> None:
        super().abandon_step()
        for unit in self.units:
            unit.forget_passes()

    def release(self) -> None:
        """Drop the gathered weights that a forward pass with no backward leaves behind."""
        for unit in self.units:
            unit.reshard()
            unit.is_open = False

    @torch.no_grad()
    def _collect_gradients(self, wanted: set[Tensor] | None) -> None:
        """Move the gradients that FSDP has reduced onto the local shards in `wanted`, and drop the others."""
        for local, param in self.global_of.items():
            if param.requires_grad and not local.requires_grad:  # the user has unfrozen it in the model
                local.requires_grad_()
            if param.grad is not None and (wanted is None or local in wanted):
                grad = param.grad.to_local()
                local.grad = grad if local.grad is None else local.grad + grad
            param.grad = None

    def local(self, tensor: Tensor, param: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return tensor.to_local() if param in self.global_of else tensor.full_tensor()
        if param not in self.global_of or not tensor.dim():
            return tensor
        rows = -(-len(tensor) // self.world.size)  # as FSDP shards them
        return tensor[self.world.rank * rows : (self.world.rank + 1) * rows]

    def spread(self, tensor: Tensor, param: Tensor) -> Tensor:
        if param not in self.global_of or not tensor.dim():
            return tensor
        like = self.global_of[param]
        return DTensor.from_local(tensor, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def _blocks(module: nn.Module, largest: int, uses: Counter[Tensor]) -> Iterator[nn.Module]:
    """Yield the children of lists, outermost first, and inside those only if they are larger than `largest`."""
    is_list = isinstance(module, _LISTS)
    for child in entry_modules(module.children()) if is_list else module.children():
        # A tied weight must lie in a unit that holds all its users.
        is_block = is_list and all(uses.get(param, count) == count for param, count in _uses(child).items())
        if is_block:
            yield child
        if not is_block or _size(child) > largest:
            yield from _blocks(child, largest, uses)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(param for _, param in module.named_parameters(remove_duplicate=False))


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _is_sharded(module: nn.Module) -> bool:
    return any(isinstance(param, DTensor) for param in module.parameters())


def _formats(model: nn.Module, plan: Plan) -> dict[nn.Parameter, tuple[torch.dtype, torch.dtype]]:
    """The dtype in which each parameter that can be sharded is stored, and the one in which it is gathered."""
    formats: dict[nn.Parameter, set[tuple[torch.dtype, torch.dtype]]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        entry = plan.entries.get(name)
        if entry is None or name in plan.weight_dtypes or not param.dim() or not param.is_contiguous():
            continue
        # Gathering in half precision changes nothing where autocast would downcast the weight anyway.
        is_downcast = isinstance(model.get_submodule(entry.layer), _PRODUCTS)
        formats.setdefault(param, set()).add((entry.stored, entry.compute if is_downcast else entry.stored))
    embeddings = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    sparse = {each.weight for each in embeddings if each.sparse}  # FSDP cannot reduce their gradients
    return {param: forms.pop() for param, forms in formats.items() if len(forms) == 1 and param not in sparse}
