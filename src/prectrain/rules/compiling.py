"""torch.compile for a model that runs under the precision mode, whose rules it traces into the graph."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from prectrain.base import torch_internals
from prectrain.base.types import Options
from prectrain.precision.calls import Function, op_name, written_arguments
from prectrain.precision.policy import HALF
from prectrain.rules.kept import FACTORIES
from prectrain.rules.mode import PrecisionMode, Rulebook
from prectrain.rules.ranges import nearest
from prectrain.rules.rule import repairs_half


def compiled(call: Function, options: Options, repairs_assignments: bool) -> Function:
    if repairs_assignments:
        options = {**options, "backend": _repairing_assignments(options.get("backend", "inductor"))}
    # The compiler gives up after a few graphs for one code object, and every model here would share one.
    return torch.compile(FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__), **options)


def prepare_tracer(rulebook: Rulebook) -> None:
    """Tell Dynamo how to treat our own functions and tensors."""
    torch_internals.mark_static_address(rulebook.bounds.excess)  # or a graph that writes to it is no CUDA graph
    for function in (op_name, written_arguments):  # it can read neither a built-in's name nor its schema
        torch.compiler.assume_constant_result(function)
    # After a graph break, the mode's handler would be compiled as a function of its own, with guards that
    # cannot tell `x.dtype` from `x.ndim`.
    torch_internals.never_compile_alone(PrecisionMode.__torch_function__.__code__)


@contextmanager
def tracing(rulebook: Rulebook) -> Iterator[None]:
    """Have Dynamo show function modes all the factories that eager code does. By itself it shows only some."""

    def show_factories(_: object) -> None:  # Dynamo's list is slow to make, so this waits for a compilation
        shown = torch_internals.functions_traced_through_modes()
        added = {getattr(torch, name) for name in FACTORIES if hasattr(torch, name)} - shown
        shown |= added
        undo.callback(shown.difference_update, added)

    prepare_tracer(rulebook)
    with ExitStack() as undo:
        if repairs_half(rulebook.plan):
            undo.enter_context(torch_internals.before_each_compilation(show_factories))
        yield


def _repairing_assignments(backend: str | Function) -> Function:
    """The tracer keeps `tensor[index] = value` from function modes, so that one is repaired in the graph."""

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Tensor], **settings: object) -> Function:
        for module in graph.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.find_nodes(op="call_function", target=operator.setitem):
                    node.target = _assign
                module.recompile()
        return torch_internals.run_backend(backend, graph, inputs, settings)

    return compile_graph


def _assign(tensor: Tensor, index: Any, value: Tensor | float) -> None:
    if isinstance(value, Tensor):
        value = value.to(tensor.device, tensor.dtype)
    elif tensor.dtype in HALF and 0 < abs(value) < float("inf"):
        value = nearest(value, tensor.dtype)
    tensor[index] = value
