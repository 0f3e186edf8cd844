"""Where in the user's model an operation runs."""

import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from prectrain.base.errors import is_user_frame
from prectrain.base.torch_internals import CALL, function_of, next_node_number, node_number, run_backward

# Hooks would tell the running module too, but TorchScript takes none.
_CALL, _BACKWARD = getattr(nn.Module, CALL).__code__, run_backward.__code__


class Site(NamedTuple):
    """In the backward pass, this is the user's own backward code, or else the operation that is differentiated."""

    op: str
    file: str
    line: int
    layer: str
    in_module: bool = True  # false in a loss function, and in the Trainer's methods
    backward: bool = False

    @property
    def in_model(self) -> bool:
        return self.in_module and self.layer.partition(".")[0] != "loss_fn"

    @property
    def in_loss(self) -> bool:
        return not self.in_model or "loss" in self.op

    @property
    def where(self) -> str:
        inside = self.file.startswith(os.getcwd() + os.sep)
        return f"{os.path.relpath(self.file) if inside else self.file}:{self.line}" if self.file else "the recipe"

    def label(self, with_layer: bool = False) -> str:
        layer = f" (layer {self.layer!r})" if with_layer and self.in_model and self.layer else ""
        return f"{self.op} at {self.where}{layer}"


def user_place(frames: Iterable[tuple[FrameType, int]] | None = None) -> tuple[str, int]:
    """Return the file and line of the first of `frames` that is the user's. By default, those of the caller."""
    frames = traceback.walk_stack(None) if frames is None else frames
    return next(((frame.f_code.co_filename, line) for frame, line in frames if is_user_frame(frame)), ("", 0))


class Locator:
    """Finds sites on the Python stack, and remembers those of the forward pass for the backward pass.

    Attributes:
        first: the first site of each layer that has run an operation.
        backward_code: the user's hooks and custom backward functions.
    """

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.modules = {
            name: module for prefix, root in roots.items() for name, module in root.named_modules(prefix=prefix)
        }
        self.first: dict[str, Site] = {}
        self.backward_code: dict[Site, None] = {}
        self._names = {id(module): name for name, module in reversed(self.modules.items())}
        self._is_users: dict[CodeType, bool] = {}
        self._by_node: dict[int, Site] = {}

    @property
    def called(self) -> list[str]:
        """The modules that have run an operation, by themselves or in a submodule, in the order of the pass."""
        paths = [layer.split(".") for layer in self.first]
        return list(dict.fromkeys(".".join(path[:n]) for path in paths for n in range(len(path) + 1)))

    def site_of(self, error: BaseException) -> Site:
        frames = list(traceback.walk_tb(error.__traceback__))
        layers = [self._names.get(id(frame.f_locals["self"])) for frame, _ in frames if frame.f_code is _CALL]
        layer = next((name for name in reversed(layers) if name is not None), "")
        return Site("the call", *user_place(reversed(frames)), layer)

    def locate(self, op: str, node: Node | None) -> Site:
        """`node` is the autograd node that is running, if any."""
        site = self._from_stack(op, stop_at_backward=node is not None)
        if node is None or site.in_module:  # the latter is a checkpointed block's second forward pass
            # Autograd numbers its nodes, and makes each just before its operation is dispatched.
            self._by_node.setdefault(next_node_number() - 1, site)
            self.first.setdefault(site.layer, site)
            return site
        forward = self._by_node.get(node_number(node)) or self._from_stack(op, stop_at_backward=False)
        if not site.file:
            return forward._replace(backward=True)
        site = forward._replace(op=op, file=site.file, line=site.line, backward=True)
        self.backward_code[site] = None
        return site

    def _from_stack(self, op: str, stop_at_backward: bool) -> Site:
        file, line, layer, custom = "", 0, None, None
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and not (file and layer is not None):
            code = frame.f_code
            if code is _CALL:
                layer = self._names.get(id(frame.f_locals["self"])) if layer is None else layer
            elif code is _BACKWARD and stop_at_backward:
                break
            elif code.co_name == "__torch_dispatch__":  # what came before is a tensor subclass's own code
                file, line = "", 0
            elif not file and "recorded_at" in code.co_varnames:  # a tape stands in for the user's loop
                file, line = frame.f_locals["recorded_at"]
            elif not file:
                if (is_users := self._is_users.get(code)) is None:
                    is_users = self._is_users[code] = is_user_frame(frame)
                if is_users:
                    file, line = code.co_filename, frame.f_lineno
                    custom = _custom_backward(frame)
            frame = frame.f_back
        if custom:
            self.backward_code[Site("backward", custom.co_filename, custom.co_firstlineno, layer or "")] = None
        return Site(op, file, line, layer or "", layer is not None)


def _custom_backward(frame: FrameType) -> CodeType | None:
    """If a frame is the forward of a custom autograd function, return its backward, which may run no operation."""
    names = frame.f_code.co_varnames
    context: Any = frame.f_locals.get(names[0]) if frame.f_code.co_name == "forward" and names else None
    return function_of(context).backward.__code__ if issubclass(type(context), BackwardCFunction) else None
