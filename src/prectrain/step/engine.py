"""A model set up for a policy, a device and a strategy, and the optimizers bound to it."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.base.tensors import map_tensors
from prectrain.optim.update import ELEMENTWISE, SCALAR_STATE, Updater
from prectrain.parallel.world import World
from prectrain.precision.placement import place
from prectrain.precision.plan import Plan, join
from prectrain.precision.policy import HALF, PrecisionPolicy
from prectrain.step.scope import Scope

if TYPE_CHECKING:
    from prectrain.parallel.sharded import Sharding

SOLE = "model"  # the name of an optimizer that was given alone
LOSS = "loss_fn"


class Engine:
    """Places the modules, builds the optimizers, and knows each weight at its full precision.

    Attributes:
        trained: the modules that are optimised and saved: the model under "", and the loss if it is one.
        params: their parameters by name, as the optimizers hold them. Under fsdp, these are local shards.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: object,
        frozen: Mapping[str, nn.Module],
        optimizer: Any,
        policy: PrecisionPolicy,
        device: torch.device,
        world: World,
        shard: bool = False,
    ) -> None:
        self.device, self.world = device, world
        loss = loss_fn if isinstance(loss_fn, nn.Module) else None
        self.trained = {"": model} if loss is None else {"": model, LOSS: loss}
        self.roots = {"": model, **frozen}
        given = _by_name(optimizer, self.trained)
        for module in frozen.values():
            if set(module.parameters()) & set(model.parameters()):
                raise PrectrainError(
                    "A frozen module shares parameters with the model. Freeze a copy.deepcopy."
                )
            module.requires_grad_(False).eval()
        self.plan = Plan(policy, self.roots, device)
        old_names = {param: name for name, param in self._named_parameters().items()}
        exact = self._place({**self.roots, **self.trained}, keep_exact=bool(given))
        self.sharding: Sharding | None = None
        if shard:
            from prectrain import sharding  # importing FSDP takes a second

            self.sharding = sharding.Sharding(model, self.plan, world)
        self.params = self._named_parameters() | (self.sharding.locals if self.sharding else {})
        keyed = isinstance(optimizer, Mapping)
        self.optimizers = {
            name: self._optimizer(name, spec, keyed, old_names) for name, spec in given.items()
        }
        self._adopt_loss_parameters()
        seed = world.broadcast(torch.initial_seed())
        self.updaters = {name: Updater(built, policy.update, seed) for name, built in self.optimizers.items()}
        self.plan.updates = {name: how for name, each in self.updaters.items() if (how := each.describe())}
        self.assign(exact)
        self.scope = Scope(self.plan, self.roots, loss)

    def _named_parameters(self) -> dict[str, Any]:
        return {
            name: param
            for prefix, module in self.trained.items()
            for name, param in module.named_parameters(prefix, remove_duplicate=False)
        }

    def _place(self, modules: Mapping[str, nn.Module], keep_exact: bool) -> dict[str, Tensor]:
        """Move and cast everything. Return the trainable weights that were rounded, as they were."""
        stored = {name: entry.stored for name, entry in self.plan.entries.items()}
        exact = {
            name: param.detach()
            for name, param in modules[""].named_parameters()
            if keep_exact
            and param.requires_grad
            and stored.get(name) in HALF
            and not nn.parameter.is_lazy(param)
        }
        # The loss goes first, so that where it refers to a part of the model, the plan has the last word.
        for prefix in sorted(modules, key=lambda prefix: prefix != LOSS):
            names = (name for name, _ in modules[prefix].named_parameters(remove_duplicate=False))
            place(
                modules[prefix],
                {n: stored[join(prefix, n)] for n in names if join(prefix, n) in stored},
                self.device,
            )
        if self.world.size > 1:
            exact = {name: value.to(self.device) for name, value in exact.items()}
            self.world.copy_from_main([*exact.values(), *self._named_parameters().values(), *self.buffers()])
        return exact

    def check_dtypes(self) -> None:
        """Refuse a model that was cast since, as by another Trainer: the plan would no longer be true."""
        for name, entry in self.plan.entries.items():
            if name in self.params and self.params[name].dtype != entry.stored:
                raise PrectrainError(
                    f"{name!r} is now {self.params[name].dtype}, but this Trainer stores it as {entry.stored}. "
                    "Another Trainer or a cast has changed the model in place. Make a new Trainer, and give "
                    "each its own copy.deepcopy of the model."
                )

    def buffers(self) -> list[Tensor]:
        return [buffer for module in self.trained.values() for buffer in module.buffers()]

    def _optimizer(self, name: str, spec: Any, keyed: bool, old_names: Mapping[Tensor, str]) -> Optimizer:
        if isinstance(spec, Optimizer):
            built = spec
            self._rebind(built, {param: self.params[path] for param, path in old_names.items()})
        else:
            prefix = name + "." if keyed else ""
            params = [param for path, param in self.params.items() if path.startswith(prefix)]
            if not params:
                raise PrectrainError(f"The optimizer has nothing to train: {name} has no parameters.")
            built = spec(list(dict.fromkeys(params)))
            if not isinstance(built, Optimizer):
                raise PrectrainError(
                    f"The optimizer factory returned a {type(built).__name__}, not an optimizer."
                )
            if self.sharding:  # a factory may ignore its argument, and make groups from the model
                self._rebind(built, {param: local for local, param in self.sharding.global_of.items()})
        self._check(built)
        return built

    def _rebind(self, optimizer: Optimizer, new: Mapping[Tensor, Tensor]) -> None:
        """Point an optimizer at the parameters as they now are, and bring its state along."""
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                param = group["params"][index] = new.get(old, old)
                if old in optimizer.state:
                    optimizer.state[param] = self.placed_state(optimizer.state.pop(old), param, group)

    def placed_state(
        self, state: Mapping[str, Any], param: Tensor, group: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return one parameter's optimizer state where it belongs. The updater narrows what it narrows."""

        def placed(tensor: Tensor) -> Tensor:
            if self.sharding and param in self.sharding.global_of and tensor.dim():
                tensor = self.sharding.cut(tensor)
            follows = tensor.is_floating_point() and param.is_floating_point() and param.dtype not in HALF
            dtype = param.dtype if follows else tensor.dtype
            if (
                tensor.shape == param.shape and not tensor.is_sparse
            ):  # fused kernels need the parameter's layout
                return torch.empty_like(param, dtype=dtype).copy_(tensor)
            return tensor.to(param.device, dtype, copy=True)

        counts_on = param.device if group.get("fused") or group.get("capturable") else "cpu"
        return {
            key: value.to(counts_on if key == "step" else value.device, copy=True)
            if key in SCALAR_STATE and isinstance(value, Tensor) and not value.dim()
            else map_tensors(placed, value)
            for key, value in state.items()
        }

    def _check(self, optimizer: Optimizer) -> None:
        kind = type(optimizer).__name__
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise PrectrainError(
                f"{kind} cannot be used: it evaluates the loss several times in a step, through a closure, "
                "which does not go with loss scaling or accumulation. Choose an optimizer such as Adam."
            )
        if self.sharding and type(optimizer) not in ELEMENTWISE:
            raise PrectrainError(
                f"{kind} may need whole tensors, and fsdp gives it shards. Use strategy=ddp."
            )
        held = {param for group in optimizer.param_groups for param in group["params"]}
        if not held & set(self.params.values()):
            raise PrectrainError(
                f"The {kind} holds none of the model's parameters, so nothing would train. Build it on this "
                f"model, or pass a factory: partial({kind}, lr=...)."
            )

    def _adopt_loss_parameters(self) -> None:
        own = [p for name, p in self.params.items() if name.startswith(LOSS + ".") and p.requires_grad]
        held = {
            p for each in self.optimizers.values() for group in each.param_groups for p in group["params"]
        }
        if self.optimizers and (missing := [param for param in dict.fromkeys(own) if param not in held]):
            optimizer = next(iter(self.optimizers.values()))
            if "initial_lr" in optimizer.param_groups[0]:  # a scheduler has counted the groups already
                optimizer.param_groups[0]["params"] += missing
            else:
                optimizer.add_param_group({"params": missing})

    def _owners(self) -> dict[Tensor, Updater]:
        return {
            p: each
            for each in self.updaters.values()
            for g in each.optimizer.param_groups
            for p in g["params"]
        }

    @torch.no_grad()
    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Set parameters by name from whole tensors, keeping what precision the update mode can."""
        owners = self._owners()
        for name, value in values.items():
            param = self.params[name]
            if self.sharding and param in self.sharding.global_of:
                value = self.sharding.cut(value)
            if param.dtype in HALF and param in owners:
                owners[param].assign(param, value)
            else:
                param.copy_(value)

    def precise(self) -> dict[str, Tensor]:
        """Return this rank's parameters by name, each with its compensation or as its master."""
        owners = self._owners()
        values = {
            p: owners[p].precise(p) if p in owners else p.detach()
            for p in dict.fromkeys(self.params.values())
            if not nn.parameter.is_lazy(p)
        }
        return {name: values[param] for name, param in self.params.items() if param in values}

    def whole(self, tensor: Tensor, param: Tensor) -> Tensor:
        """Return on the CPU all of a tensor that goes with `param`. Under fsdp, every rank must call this."""
        if self.sharding and param in self.sharding.global_of and tensor.dim():
            tensor = self.sharding.assemble(tensor, param)
        return tensor.detach().cpu()


def _by_name(optimizer: Any, trained: Mapping[str, nn.Module]) -> dict[str, Any]:
    if optimizer is None:
        return {}
    given = dict(optimizer) if isinstance(optimizer, Mapping) else {SOLE: optimizer}
    known = [
        name for prefix, module in trained.items() for name, _ in module.named_modules(prefix=prefix) if name
    ]
    for name, spec in given.items():
        if not isinstance(spec, Optimizer) and not callable(spec):
            raise PrectrainError(
                f"optimizer must be a torch optimizer, a factory such as partial(torch.optim.Adam, lr=1e-3), or "
                f"a dict of those by submodule name, but is {spec!r}."
            )
        if isinstance(optimizer, Mapping) and not isinstance(spec, Optimizer) and name not in known:
            raise PrectrainError(
                f"optimizer names {name!r}, which is no submodule.{did_you_mean(name, known)}"
            )
    return given
