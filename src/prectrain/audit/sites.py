"""Where in the user's model an operation runs."""

import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import _engine_run_backward

from prectrain.base.errors import is_user_frame

# Hooks would tell the running module too, but they change what torch.compile and TorchScript accept.
_CALL, _BACKWARD = nn.Module._call_impl.__code__, _engine_run_backward.__code__


class Site(NamedTuple):
    """In the backward pass, this is the site of the forward operation that is being differentiated."""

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
    def where(self) -> str:
        inside = self.file.startswith(os.getcwd() + os.sep)
        return f"{os.path.relpath(self.file) if inside else self.file}:{self.line}" if self.file else "the recipe"


def user_place(frames: Iterable[tuple[FrameType, int]] | None = None) -> tuple[str, int]:
    """Return the file and line of the first of `frames` that is the user's. By default, those of the caller."""
    frames = traceback.walk_stack(None) if frames is None else frames
    return next(((frame.f_code.co_filename, line) for frame, line in frames if is_user_frame(frame)), ("", 0))


class Locator:
    """Finds sites on the Python stack, and remembers those of the forward pass for the backward pass."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.modules = {
            name: module for prefix, root in roots.items() for name, module in root.named_modules(prefix=prefix)
        }
        self._names = {id(module): name for name, module in reversed(self.modules.items())}
        self._is_users: dict[CodeType, bool] = {}
        self._layers: dict[str, None] = {}
        self._by_node: dict[int, Site] = {}

    @property
    def called(self) -> list[str]:
        """The modules that have run an operation, by themselves or in a submodule, in the order of the pass."""
        paths = [layer.split(".") for layer in self._layers]
        return list(dict.fromkeys(".".join(path[:n]) for path in paths for n in range(len(path) + 1)))

    def site_of(self, error: BaseException) -> Site:
        frames = list(traceback.walk_tb(error.__traceback__))
        layers = [self._names.get(id(frame.f_locals["self"])) for frame, _ in frames if frame.f_code is _CALL]
        layer = next((name for name in reversed(layers) if name is not None), "")
        return Site("the call", *user_place(reversed(frames)), layer)

    def locate(self, op: str, node: Any) -> Site:
        """`node` is the autograd node that is running, if any."""
        site = self._from_stack(op, stop_at_backward=node is not None)
        if node is None or site.in_module:  # the latter is a checkpointed block's second forward pass
            # Private: autograd numbers its nodes, and makes each just before its operation is dispatched.
            self._by_node.setdefault(torch.autograd._get_sequence_nr() - 1, site)
            self._layers[site.layer] = None
            return site
        forward = self._by_node.get(node._sequence_nr()) or self._from_stack(op, stop_at_backward=False)
        return forward._replace(backward=True)

    def _from_stack(self, op: str, stop_at_backward: bool) -> Site:
        file, line, layer = "", 0, None
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and not (file and layer is not None):
            code = frame.f_code
            if code is _CALL:
                layer = self._names.get(id(frame.f_locals["self"])) if layer is None else layer
            elif code is _BACKWARD and stop_at_backward:
                break
            elif code.co_name == "__torch_dispatch__":  # what came before is a tensor subclass's own code
                file, line = "", 0
            elif not file:
                if (is_users := self._is_users.get(code)) is None:
                    is_users = self._is_users[code] = is_user_frame(frame)
                if is_users:
                    file, line = code.co_filename, frame.f_lineno
            frame = frame.f_back
        return Site(op, file, line, layer or "", layer is not None)
