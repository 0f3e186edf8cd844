"""The private names of torch that prectrain relies on. A test looks each one up, and names any that torch has dropped.

`_alias` binds torch's own object, so a hot path pays nothing for the detour. A function under `@_uses` is for an
attribute of an instance, and for a name whose module is slow to import.
"""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.hooks import RemovableHandle

T = TypeVar("T")

NAMES: list[str] = []  # in the form that `pkgutil.resolve_name` takes
ATTRIBUTES: list[tuple[Callable[[], object], str]] = []  # those that only an instance has, each with a way to make one


def _alias(name: str) -> Any:
    NAMES.append(name)
    return pkgutil.resolve_name(name)


def _uses(*names: str, on: Callable[[], object] | None = None) -> Callable[[T], T]:
    if on is None:
        NAMES.extend(names)
    else:
        ATTRIBUTES.extend((on, name) for name in names)
    return lambda function: function


# Function modes and dispatch modes.

function_mode_count = _alias("torch:_C._len_torch_function_stack")
function_mode_at = _alias("torch:_C._get_function_stack_at")
push_function_mode = _alias("torch:_C._push_on_torch_function_stack")
pop_function_mode = _alias("torch:_C._pop_torch_function_stack")
no_torch_function = _alias("torch:_C.DisableTorchFunction")
no_subclass_torch_function = _alias("torch:_C.DisableTorchFunctionSubclass")
dispatch_mode_count = _alias("torch:_C._len_torch_dispatch_stack")
no_dispatch_modes = _alias("torch.utils._python_dispatch:_disable_current_modes")
no_function_override = _alias("torch:_C._disabled_torch_function_impl")  # for a subclass's `__torch_function__`
make_wrapper_subclass = _alias("torch:Tensor._make_wrapper_subclass")
tree_flatten = _alias("torch.utils._pytree:tree_flatten")
tree_unflatten = _alias("torch.utils._pytree:tree_unflatten")
tree_leaves = _alias("torch.utils._pytree:tree_leaves")
tree_map = _alias("torch.utils._pytree:tree_map")
tree_map_only = _alias("torch.utils._pytree:tree_map_only")

# One kernel for a list of tensors.

foreach_add_ = _alias("torch:_foreach_add_")
foreach_copy_ = _alias("torch:_foreach_copy_")
foreach_lerp_ = _alias("torch:_foreach_lerp_")
foreach_mul = _alias("torch:_foreach_mul")
foreach_mul_ = _alias("torch:_foreach_mul_")
foreach_norm = _alias("torch:_foreach_norm")
foreach_sub = _alias("torch:_foreach_sub")

# Tensors and autograd.

version_of: Callable[[Tensor], int] = _uses("torch:Tensor._version")(attrgetter("_version"))
has_storage = _alias("torch:_C._has_storage")
current_autograd_node = _alias("torch:_C._current_autograd_node")
next_node_number = _alias("torch:autograd._get_sequence_nr")
is_profiling = _alias("torch:autograd._profiler_enabled")
run_backward = _alias("torch.autograd.graph:_engine_run_backward")  # `backward`, out of sight of function modes
assert_async = _alias("torch:_assert_async")
is_functorch_active = _alias("torch:_C._are_functorch_transforms_active")
is_functorch_tensor = _alias("torch:_C._functorch.is_functorch_wrapped_tensor")


@_uses("torch:_lazy_clone")
def mark_unwritten(tensor: Tensor) -> None:
    """Make a tensor's storage copy-on-write. As nothing shares it, the first write only takes the mark away."""
    torch._lazy_clone(tensor)


is_unwritten = _alias("torch:_C._is_cow_tensor")  # unlike a version counter, this sees a write through `.data`


@_uses("torch:autograd.graph.Node._sequence_nr")
def node_number(node: Any) -> int:
    """Return what `next_node_number` was when an autograd node was made."""
    return node._sequence_nr()


class _Example(torch.autograd.Function):
    pass


@_uses("_forward_cls", on=lambda: _Example._backward_cls)  # type: ignore[attr-defined]
def function_of(node: Any) -> Any:
    """Return the `autograd.Function` that made a node."""
    return node._forward_cls


@_uses("torch:Tensor._backward_hooks")
def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((tensor._backward_hooks or {}).values())


@_uses("torch:Tensor._post_accumulate_grad_hooks")
def accumulation_hooks(tensor: Tensor) -> dict[int, Callable[[Tensor], None]]:
    """Return the very dict of the hooks that follow the accumulation of a gradient, or a new one if there is none."""
    hooks = tensor._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


@_uses("torch:Tensor._base")
def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


# Operators.

schema_of: Callable[[Any], Any] = _uses("torch:ops.aten.mm.default._schema")(attrgetter("_schema"))


@_uses("torch:ops.aten.mm.default._schema")
@cache
def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """Return the position and name of each argument that an overload in `torch.ops` declares that it writes to."""
    arguments = enumerate(operator._schema.arguments) if hasattr(operator, "_schema") else ()
    return tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write)


@_uses("m.impl", "m.reset", on=lambda: torch.library.Library("aten", "IMPL"))
def set_kernels(library: torch.library.Library, key: str, kernels: Mapping[str, Callable[..., object]]) -> None:
    """Make `kernels` the only ones of `library`. Each takes a dispatch key set first.

    The public way is a new library each time, which takes milliseconds and leaks a kilobyte.
    """
    native: Any = library.m
    native.reset()
    for name, kernel in kernels.items():
        native.impl(name, key, kernel, True)


@_uses("torch:_use_cudnn_rnn_flatten_weight")
def cudnn_flattens_rnns() -> bool:
    return torch._use_cudnn_rnn_flatten_weight()


@_uses("torch:_cudnn_rnn_flatten_weight")
def flatten_rnn_weights(weights: list[Tensor], *layout: Any) -> None:
    """The call behind `flatten_parameters`, which itself takes neither bf16 weights nor cast copies."""
    torch._cudnn_rnn_flatten_weight(weights, *layout)


# Modules.

NormBase = _alias("torch.nn.modules.batchnorm:_NormBase")  # BatchNorm and InstanceNorm
CALL = "_call_impl"  # the method that runs a module's hooks and its forward
COMPILED_CALL = "_compiled_call_impl"  # which `Module.compile` sets, and which then runs in its place
NAMES.append(f"torch:nn.Module.{CALL}")
ATTRIBUTES.append((nn.Module, COMPILED_CALL))
GLOBAL_HOOKS = [
    _alias(f"torch.nn.modules.module:_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


@_uses("torch:nn.Module._apply")
def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """The method behind `Module.to`. Unlike that, it can give each parameter and buffer a dtype of its own."""
    module._apply(convert)


@_uses("_modules", on=nn.Module)
def all_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_children`, but a child that has two names is yielded under both."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


@_uses("_parameters", "_buffers", "_non_persistent_buffers_set", on=nn.Module)
def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """Return the very dicts of a module's parameters and buffers, and the names of the buffers that are not saved."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


@_uses("_parameters", "_modules", on=nn.Module)
def member_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the very dicts of a module's parameters and children."""
    return module._parameters, module._modules


@_uses("_flat_weights", on=lambda: nn.RNN(1, 1))
def rnn_weights(rnn: nn.RNNBase) -> list[Any]:
    """Return the weights in the order in which cuDNN takes them."""
    return rnn._flat_weights


def _scheduled_step() -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD([torch.zeros(1)])
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    optimizer.step()
    return optimizer


@_uses("_opt_called", on=_scheduled_step)
def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell schedulers of a step that did not go through `optimizer.step`."""
    vars(optimizer)["_opt_called"] = True


# The compiler. None of this may run before torch.compile is in use, as importing it takes seconds.


@_uses("torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer")
def call_allowing_side_effects(function: Callable[..., object], *args: object) -> None:
    """Call `function` inside a traced higher-order operator, such as a checkpointed block."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


@_uses("torch._dynamo.variables.torch:get_overridable_functions")
def functions_traced_through_modes() -> set[Callable[..., object]]:
    """Return Dynamo's own cached set of the functions that it shows to function modes."""
    return torch._dynamo.variables.torch.get_overridable_functions()


@_uses("torch._dynamo:callback_handler.register_start_callback", "torch._dynamo:callback_handler.remove_start_callback")
@contextmanager
def before_each_compilation(callback: Callable[[object], None]) -> Iterator[None]:
    torch._dynamo.callback_handler.register_start_callback(callback)
    try:
        yield
    finally:
        with suppress(ValueError):  # torch.compiler.reset() has removed it
            torch._dynamo.callback_handler.remove_start_callback(callback)


@_uses("torch._dynamo.exc:Unsupported")
def graph_break_error() -> type[Exception]:
    return torch._dynamo.exc.Unsupported


@_uses("torch._dynamo:mark_static_address")
def mark_static_address(tensor: Tensor) -> None:
    from torch._dynamo import mark_static_address

    mark_static_address(tensor)


@_uses(
    "torch._dynamo.eval_frame:set_code_exec_strategy",
    "torch._dynamo.types:FrameExecStrategy",
    "torch._dynamo.types:FrameAction.SKIP",
)
def never_compile_alone(code: CodeType) -> None:
    """Keep Dynamo from compiling `code`, or what it calls, as a frame of its own. Graphs may still inline it."""
    from torch._dynamo import eval_frame, types

    eval_frame.set_code_exec_strategy(code, types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP))


@_uses("torch._dynamo:lookup_backend", "torch._inductor:list_mode_options")
def run_backend(backend: Any, graph: torch.fx.GraphModule, inputs: list[Tensor], settings: dict[str, Any]) -> Any:
    """Compile a graph as `torch.compile` does with this backend, and the `mode` and `options` in `settings`."""
    if backend == "inductor":
        patches = torch._inductor.list_mode_options(settings.get("mode") or "default")
        settings = {"config_patches": patches | (settings.get("options") or {})}
    return torch._dynamo.lookup_backend(backend)(graph, inputs, **settings)


# Files, signals and loaders.

open_zip_writer = _alias("torch.serialization:_open_zipfile_writer")  # with the next, the two halves of `torch.save`
save_records = _alias("torch.serialization:_save")
watch_loader_workers = _alias("torch.utils.data._utils.signal_handling:_set_SIGCHLD_handler")


@_uses("_iterator", on=lambda: torch.utils.data.DataLoader([0]))  # type: ignore[arg-type]
def persistent_workers(loader: object) -> Any:
    """Return the iterator that keeps a loader's workers between passes, or None before its first pass."""
    return vars(loader)["_iterator"]


def end_workers(loader: object) -> None:
    vars(loader)["_iterator"] = None


@_uses("_shared_seed", on=lambda: iter(torch.utils.data.DataLoader([0])))  # type: ignore[arg-type]
def set_resume_message(workers: object, message: object) -> None:
    """Set what is pickled to each persistent worker as its next pass begins. Only a DataPipe reads it."""
    vars(workers)["_shared_seed"] = message


# Process groups.


@_uses("torch.distributed:ProcessGroup._get_backend", "torch.distributed:ProcessGroup._device_types")
def timeout_of(group: Any) -> Any:
    """Return the time-out that was given to `init_process_group`."""
    return group._get_backend(group._device_types[0]).options._timeout


@_uses("torch.distributed:ProcessGroup._get_sequence_number_for_group")
def collectives_begun(group: Any) -> int:
    return group._get_sequence_number_for_group()


@_uses("torch.distributed.distributed_c10d:_abort_process_group")
def abort_process_groups() -> None:
    """The orderly way to end them waits for ranks that may themselves be waiting for this one."""
    torch.distributed.distributed_c10d._abort_process_group()


# FSDP2, which is slow to import. A group is the private object that gathers and reduces a module's parameters.

_FSDP = "torch.distributed.fsdp._fully_shard"


@_uses(
    "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    f"{_FSDP}._fsdp_param:FSDPParam.to_accumulated_grad_if_needed",
    *(
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup.{name}"
        for name in ("unshard", "reshard", "is_unsharded", "post_backward", "finalize_backward")
    ),
)
def fsdp_group(module: Any) -> Any:
    """Return None if all of a sharded module's parameters are ignored, or in the groups of its children."""
    return module._get_fsdp_state()._fsdp_param_group


def fsdp_hooks(module: Any) -> list[RemovableHandle]:
    state = module._get_fsdp_state()
    return [state._pre_forward_hook_handle, state._post_forward_hook_handle]


@_uses(f"{_FSDP}._fsdp_state:FSDPState._lazy_init")
def make_fsdp_root(module: Any) -> None:
    """FSDP would take whichever module is called first for the root."""
    module._get_fsdp_state()._lazy_init()


@_uses("torch.distributed._composable_state:_module_state_mapping")
def forget_fsdp_state(module: nn.Module) -> None:
    torch.distributed._composable_state._module_state_mapping.pop(module, None)


def fsdp_is_gathering(group: Any) -> bool:
    return group._all_gather_result is not None


def fsdp_has_gathered(param: Any) -> bool:
    """Whether one of a group's `fsdp_params` has ever been gathered."""
    return hasattr(param, "_unsharded_param")


@_uses(f"{_FSDP}._fsdp_common:TrainingState.IDLE")
def fsdp_is_idle(group: Any) -> bool:
    return group._training_state.name == "IDLE"


def set_fsdp_idle(module: Any) -> None:
    state = module._get_fsdp_state()
    state._fsdp_param_group._training_state = state._training_state = type(state._training_state).IDLE
    state._state_ctx.iter_forward_root = None


def forget_fsdp_passes(module: Any) -> None:
    """Drop a gather that is under way, and the order in which to prefetch."""
    group = fsdp_group(module)
    group._all_gather_result = None
    group._post_forward_indices.clear()
    group.comm_ctx.post_forward_order.clear()
    module._get_fsdp_state()._state_ctx.post_backward_final_callback_queued = False
