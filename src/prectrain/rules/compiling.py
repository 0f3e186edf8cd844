"""torch.compile for a model that runs under the precision mode, whose rules it traces into the graph."""

import operator
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from prectrain.precision.calls import op_name
from prectrain.precision.policy import HALF
from prectrain.rules.mode import PrecisionMode
from prectrain.rules.overflow import call_site
from prectrain.rules.ranges import nearest
from prectrain.rules.rulebook import Rulebook
from prectrain.rules.wide import FACTORIES


def compiled(call: Any, options: Mapping[str, Any], repairs_assignments: bool) -> Callable[..., Any]:
    if repairs_assignments:
        options = {**options, "backend": _repairing_assignments(options.get("backend", "inductor"))}
    # The compiler gives up after a few graphs for one code object, and every model here would share one.
    return torch.compile(FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__), **options)


def prepare_tracer(rulebook: Rulebook) -> None:
    from torch._dynamo import eval_frame, mark_static_address, types  # private, and slow to import
    from torch._dynamo.variables.torch import get_overridable_functions

    # The tracer shows function modes only some of the factories that eager code does. This is its cached list.
    get_overridable_functions().update(getattr(torch, name) for name in FACTORIES if hasattr(torch, name))
    mark_static_address(rulebook.bounds.excess)  # or a graph that writes to it could not be a CUDA graph
    torch.compiler.assume_constant_result(op_name)  # the tracer cannot read a built-in's name
    torch.compiler.assume_constant_result(call_site)  # nor the stack
    # After a graph break, the mode's handler would be compiled as a function of its own, with guards that
    # cannot tell `x.dtype` from `x.ndim`. Skipping it there still lets the model's graphs inline it.
    never = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(PrecisionMode.__torch_function__.__code__, never)


def _repairing_assignments(backend: Any) -> Callable[..., Any]:
    """The tracer keeps `tensor[index] = value` from function modes, so that one is repaired in the graph."""

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Tensor], **settings: Any) -> Any:
        for module in graph.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.find_nodes(op="call_function", target=operator.setitem):
                    node.target = _assign
                module.recompile()
        if backend == "inductor":  # torch.compile translates its mode and options only for its own default
            patches = torch._inductor.list_mode_options(settings.get("mode") or "default")
            settings = {"config_patches": patches | (settings.get("options") or {})}
        return torch._dynamo.lookup_backend(backend)(graph, inputs, **settings)

    return compile_graph


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    if isinstance(value, Tensor):
        value = value.to(tensor.device, tensor.dtype)
    elif tensor.dtype in HALF and 0 < abs(value) < float("inf"):
        value = nearest(value, tensor.dtype)
    tensor[index] = value
