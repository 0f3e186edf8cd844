"""FSDP2, set up from a plan.

One FSDP unit takes one dtype. So the parameters that the plan treats like most of the model are sharded,
and the exceptions, such as BatchNorm or a layer kept in fp32, stay whole on every rank and are averaged as
under ddp. Optimizers see each rank's shard as an ordinary tensor.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from prectrain.base.modules import entry_modules
from prectrain.parallel.replicated import Replicated
from prectrain.parallel.world import World
from prectrain.precision.plan import Plan

_PRODUCTS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
_LISTS = (nn.ModuleList, nn.Sequential)


class Sharded(Replicated):
    """Shards `model` in place."""

    def __init__(self, model: nn.Module, plan: Plan, world: World) -> None:
        super().__init__(world)
        self.units: list[Any] = []
        mesh = init_device_mesh(plan.device.type, (world.size,))
        formats = _formats(model, plan)
        owners = Counter(param for module in model.modules() for param in module.parameters(recurse=False))
        sizes: Counter[tuple[torch.dtype, torch.dtype]] = Counter()
        for param, form in formats.items():
            sizes[form] += param.numel()
        main = max(sizes, key=sizes.__getitem__, default=(torch.float32, torch.float32))
        tops = list(entry_modules([model]))
        inside = Counter(param for top in tops for param in top.parameters())
        whole = {p for p in model.parameters() if formats.get(p) != main or inside[p] != 1}
        precision = MixedPrecisionPolicy(main[1], reduce_dtype=torch.float32, cast_forward_inputs=False)
        for top in tops:
            blocks = [b for m in top.modules() if isinstance(m, _LISTS) for b in entry_modules(m.children())]
            # A tied weight must lie in a unit that holds all its users.
            blocks = [
                b for b in dict.fromkeys(blocks) if all(owners[p] == 1 for p in b.parameters() if p in owners)
            ]
            for unit in [*reversed(blocks), top]:
                if unit is top or any(p in formats and p not in whole for p in unit.parameters()):
                    self.units.append(fully_shard(unit, mesh=mesh, mp_policy=precision, ignored_params=whole))
        named = model.named_parameters(remove_duplicate=False)
        sharded: dict[str, Any] = {name: param for name, param in named if isinstance(param, DTensor)}
        shards = {id(p): nn.Parameter(p.detach().to_local(), p.requires_grad) for p in sharded.values()}
        self.shards = {name: shards[id(param)] for name, param in sharded.items()}
        self.global_of = {self.shards[name]: param for name, param in sharded.items()}

    def backward(
        self,
        run: Callable[[Sequence[Tensor] | None], None],
        inputs: Sequence[Tensor] | None,
        params: Collection[Tensor],
        exchange: bool,
    ) -> None:
        for unit in self.units:
            unit.set_requires_gradient_sync(exchange, recurse=False)
        # FSDP's hooks need the whole backward pass, so what it adds outside `inputs` is dropped afterwards.
        kept = {param: param.grad for param in set(params) - set(inputs)} if inputs else {}
        for param in kept:
            param.grad = None
        run(None)
        self._collect_gradients(set(inputs) if inputs else None)
        for param, grad in kept.items():
            param.grad = grad

    def total_norms(self, norms: Tensor, params: Collection[Tensor]) -> Tensor:
        squares = norms.square()
        self.world.average([squares])
        parts = [self.world.size if param in self.global_of else 1 for param in params]
        return (squares * torch.tensor(parts).to(squares.device, non_blocking=True)).sqrt()

    def release(self) -> None:
        """Drop the gathered weights that a forward pass with no backward leaves behind."""
        for unit in self.units:
            unit.reshard()

    def _collect_gradients(self, wanted: set[Tensor] | None) -> None:
        """Move the gradients that FSDP has reduced onto the local shards in `wanted`, and drop the others."""
        for local, param in self.global_of.items():
            local.data = param.detach().to_local()  # FSDP may have moved it, to pad it
            if param.grad is not None and (wanted is None or local in wanted):
                grad = param.grad.to_local()
                local.grad = grad if local.grad is None else local.grad + grad
            param.grad = None

    def local(self, tensor: Tensor, param: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return tensor.to_local()
        if param not in self.global_of or not tensor.dim():
            return tensor
        rows = -(-len(tensor) // self.world.size)  # as FSDP deals them
        return tensor[self.world.rank * rows : (self.world.rank + 1) * rows]

    def spread(self, tensor: Tensor, param: Tensor) -> Tensor:
        if param not in self.global_of or not tensor.dim():
            return tensor
        like = self.global_of[param]
        return DTensor.from_local(
            tensor, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )


def _formats(model: nn.Module, plan: Plan) -> dict[nn.Parameter, tuple[torch.dtype, torch.dtype]]:
    """The dtype in which each parameter that can be sharded is stored, and the one in which it is gathered."""
    formats: dict[nn.Parameter, set[tuple[torch.dtype, torch.dtype]]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        entry = plan.entries.get(name)
        if entry is None or name in plan.weight_dtypes or not param.dim() or not param.is_contiguous():
            continue
        # Gathering in half precision changes nothing where autocast would narrow the weight anyway.
        narrowed = isinstance(model.get_submodule(entry.layer), _PRODUCTS)
        formats.setdefault(param, set()).add((entry.stored, entry.compute if narrowed else entry.stored))
    return {param: forms.pop() for param, forms in formats.items() if len(forms) == 1}
