"""The private names of torch that prectrain relies on. A test looks each one up, and names any that torch has dropped.

`_alias` binds torch's own object, so a hot path pays nothing for the detour. A function under `@_uses` is for an
attribute of an instance, and for a name whose module is slow to import.
"""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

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

# Tensors and autograd.

run_backward = _alias("torch.autograd.graph:_engine_run_backward")  # `backward`, out of sight of function modes
assert_async = _alias("torch:_assert_async")
is_functorch_active = _alias("torch:_C._are_functorch_transforms_active")
is_functorch_tensor = _alias("torch:_C._functorch.is_functorch_wrapped_tensor")


@_uses("torch:_lazy_clone")
def mark_unwritten(tensor: Tensor) -> None:
    """Make a tensor's storage copy-on-write. As nothing shares it, the first write only takes the mark away."""
    torch._lazy_clone(tensor)


is_unwritten = _alias("torch:_C._is_cow_tensor")  # unlike a version counter, this sees a write through `.data`


@_uses("torch:Tensor._base")
def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


# Operators.


@_uses("torch:ops.aten.mm.default._schema")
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
NAMES.append(f"torch:nn.Module.{CALL}")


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


@_uses("_flat_weights", on=lambda: nn.RNN(1, 1))
def rnn_weights(rnn: nn.RNNBase) -> list[Any]:
    """Return the weights in the order in which cuDNN takes them."""
    return rnn._flat_weights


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
