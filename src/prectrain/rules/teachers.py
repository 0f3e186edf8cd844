"""Parameters that the user's code writes to by hand, as it does to a momentum teacher or a target network.

No optimizer keeps the small updates of a half-precision parameter that gets no gradient, so once it is written to,
it is stored in fp32. In a pass, the function mode sees the write. Between passes, in a callback or an own loop, the
parameters that could be a teacher's take a class that shows their calls to the same code. There a write counts only
when it is repeated, since loading weights is a write too.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property, partial
from types import FrameType, MethodType, SimpleNamespace
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.weak import WeakIdKeyDictionary

from prectrain.base.errors import is_user_frame
from prectrain.base.modules import extent, named_parameters, storage_of
from prectrain.base.torch_internals import no_subclass_torch_function
from prectrain.base.types import StateDict
from prectrain.precision import originals
from prectrain.precision.calls import Args, Call, Function, Kwargs, Run, op_name
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, dtype_name
from prectrain.rules.reporter import Draft, Reporter
from prectrain.rules.rule import RuleSet, Stage, repairs, rule

_ARITHMETIC = ("add", "sub", "subtract", "mul", "multiply", "div", "lerp", "addcmul", "addcdiv", "addmm")
_UPDATES = frozenset(
    (
        *_ARITHMETIC,  # with out=
        *(f"{prefix}{name}_" for name in (*_ARITHMETIC, "copy") for prefix in ("", "_foreach_")),
        *("index_add_", "index_copy_", "scatter_add_", "index_put_", "indexed assignment", "__set__"),
    )
)
_IN_PLACE = [name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")]
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__
_UPCASTS = ("float", "to", "type", "type_as")
_FIRST_PASSES, _REPEAT_WITHIN = 3, 64  # passes

_watchers: "weakref.WeakSet[Teachers]" = weakref.WeakSet()


def _stores_half(plan: Plan) -> bool:
    return repairs(plan) and any(entry.stored in HALF for entry in plan.entries.values())


class Teachers(RuleSet):
    """
    Attributes:
        upcast: the names of the parameters that are now stored in fp32.
        run: in a trial, which must change no parameter's dtype, the run's own `Teachers`.
    """

    def __init__(self, plan: Plan, report: Reporter) -> None:
        super().__init__(plan, report)
        roots = plan.roots if _stores_half(plan) else {}
        named = (each for prefix, root in roots.items() for each in root.named_parameters(prefix))
        self.params = {name: param for name, param in named if storage_of(param) is not None}
        self._averages = [m for root in roots.values() for m in root.modules() if isinstance(m, AveragedModel)]
        self.upcast: list[str] = []
        self.run: Teachers | None = None
        self.writes_back = False  # whether a trained parameter is written through a copy, which a graph would lose
        self._untrained = dict(self.params)  # those that have had no gradient
        self._had_backward = self._resume_watching = False
        self._due: dict[str, Draft | None] = {}  # those to upcast, if they stay without a gradient
        self._passes = 0
        self._last_write: dict[str, int] = {}  # the pass after which each was last written
        self._classes: dict[Tensor, type] = {}  # those of the watched parameters
        self._former = WeakIdKeyDictionary()  # like `_by_storage`, for where the upcast parameters were
        self._copies = WeakIdKeyDictionary()  # by the storage of an fp32 copy: its source, and its strides

    def __del__(self) -> None:  # an own loop has no end but this
        if self._classes:
            self.unwatch()

    # Seeing a write.

    @rule(*_UPDATES, *_IN_PLACE, *_UPCASTS, when=_stores_half, stage=Stage.WRITES)
    def see(self, run_next: Run, call: Call) -> object:
        if call.name in _UPCASTS:
            source, result = call.args[0], run_next(call)
            if source.dtype in HALF and isinstance(result, Tensor) and result.dtype == torch.float32:
                self._note_copy(source, result)
            return result
        if call.name in _ARITHMETIC and call.name != "lerp" and "out" not in call.kwargs:
            return run_next(call)
        if "lerp" in call.name and self._followers and len({t.dtype for t in call.tensors() if t.dim()}) > 1:
            call = call.in_fp32()  # unlike `add_`, it refuses a teacher and a student of different dtypes
        if torch.compiler.is_compiling():
            return run_next(call)
        if call.name == "__set__":
            return self._assign(run_next, call) if call.func == _SET_DATA else run_next(call)
        written = call.write_to or call.written()
        for tensor in written if call.name in _UPDATES else []:
            self._note_write(call, tensor)
        result = run_next(call)
        for tensor in written if self._copies else []:
            self._write_back(call, tensor)
        return result

    def _assign(self, run_next: Run, call: Call) -> object:
        """`weight.data = value` gives the weight another storage."""
        name = self._name_of(tensor := call.args[0])
        self._note_write(call, tensor)
        result = run_next(call)
        if name is not None and tensor is self.params[name] and self._name_of(tensor) != name:
            self._by_storage.setdefault(tensor.untyped_storage(), []).append((name, extent(tensor)))
        return result

    def _note_write(self, call: Call, tensor: Tensor) -> None:
        if tensor.dtype not in HALF or tensor.grad_fn is not None or (name := self._name_of(tensor)) is None:
            return
        param = self.params[name]
        if param.dtype not in HALF and tensor.untyped_storage() in self._former:  # a view from before the upcast
            offset = tensor.storage_offset() - dict(self._former[tensor.untyped_storage()])[name].start
            _point(tensor, param.detach().as_strided(tensor.shape, tensor.stride(), offset))
        elif name in self._untrained and name not in self._due and param.grad is None and self._is_repeated(name):
            module = name.partition(".")[0]
            what = f"stored the weights of {module!r} in fp32, as {dtype_name(param.dtype)} loses small updates"
            op = call.name.replace("__set__", "assignment to .data")
            self._due[name] = self.report.draft(op, what, f"pass layers={{{module!r}: 'fp32'}}")

    def _is_repeated(self, name: str) -> bool:
        if not self._classes:  # in a pass
            return True
        last, self._last_write[name] = self._last_write.get(name), self._passes
        return last is not None and 0 < self._passes - last <= _REPEAT_WITHIN

    def _name_of(self, tensor: Tensor) -> str | None:
        """Return the name of the parameter whose memory `tensor` shares, as `.data` and views do."""
        if (storage := storage_of(tensor)) is None:
            return None
        places = (*self._by_storage.get(storage, ()), *self._former.get(storage, ()))
        return next((name for name, place in places if tensor.storage_offset() in place), None)

    @cached_property
    def _by_storage(self) -> WeakIdKeyDictionary:
        """The names and extents of the parameters in each storage. An RNN's all lie in one."""
        places = WeakIdKeyDictionary()
        for name, param in self.params.items():
            places.setdefault(param.untyped_storage(), []).append((name, extent(param)))
        return places

    def _note_copy(self, source: Tensor, copy: Tensor) -> None:
        """In the fp32 model that the user gave, `weight.float()` was the weight itself, so a write to it counted."""
        if torch.compiler.is_compiling() or copy.requires_grad or copy.device != source.device:
            return
        if originals.was_rounded(source):
            self._copies[copy.untyped_storage()] = source.detach(), copy.stride()

    def _write_back(self, call: Call, tensor: Tensor) -> None:
        if tensor.requires_grad or (storage := storage_of(tensor)) is None or storage not in self._copies:
            return
        source, strides = self._copies[storage]
        source.data.copy_(tensor.as_strided(source.shape, strides, 0))
        self._note_write(call, source)
        self.writes_back |= self._had_backward and self._name_of(source) not in self._untrained

    # Passes.

    @cached_property
    def _followers(self) -> list[str]:
        """The parameters without a gradient that could follow a trained one, since they have its shape."""
        shapes = {param.shape for param in self.params.values() if param.requires_grad}
        return [name for name, param in self._untrained.items() if param.shape in shapes or name in self.upcast]

    def _is_known(self, name: str) -> bool:
        """Whether a parameter is known to get no gradient. Many a teacher's still require one."""
        return name in self._untrained and (self._had_backward or not self.params[name].requires_grad)

    @property
    def needs_eager(self) -> bool:
        """Whether the next training pass has to run in Python, where its writes can be seen."""
        return self.writes_back or bool(self._due) or (self._passes < _FIRST_PASSES and bool(self._followers))

    def start_pass(self, training: bool) -> None:
        if self.run is not None:
            self._resume_watching = self.run.unwatch()
            self.run._adapt_averages()
            return
        self.unwatch()
        self._adapt_averages()
        for name in [name for name in self._due if self._is_known(name)]:
            if (draft := self._due.pop(name)) is not None:
                self.report.publish(draft)
            self._upcast(name)
        self._passes += training

    def end_pass(self) -> None:
        if self.run is None and 0 < self._passes <= _FIRST_PASSES and repairs(self.plan):
            self._upcast_state()
        if self.run is None or self._resume_watching:
            (self.run or self).watch()

    def _upcast_state(self) -> None:
        """A running average that starts as an activation has that one's dtype, and would lose its updates too."""
        for module in (each for root in self.plan.roots.values() for each in root.modules()):
            plain = {key: value for key, value in vars(module).items() if type(value) is Tensor and not value.is_nested}
            statistics = {key: value for key, value in plain.items() if value.numel() in (1, *value.shape)}
            for key, tensor in (dict(module.named_buffers(recurse=False)) | statistics).items():
                if tensor.dtype in HALF and not (tensor.requires_grad or originals.was_rounded(tensor)):
                    setattr(module, key, tensor.float())

    def end_backward(self) -> None:
        self._had_backward = True
        for name in [name for name, param in self._untrained.items() if param.grad is not None]:
            del self._untrained[name]
            self._due.pop(name, None)
            vars(self).pop("_followers", None)

    def watch(self) -> None:
        """Have the calls on the parameters that could be a teacher's come to `see`, until `unwatch`."""
        for name in self._followers if self.run is None else []:
            param = self.params[name]
            if (self._is_known(name) or name in self.upcast) and not isinstance(param, _Watched):
                self._classes[param] = type(param)
                param.__class__ = _watched(type(param))
        if self._classes:
            _watchers.add(self)
            self._adapt_averages()

    def _adapt_averages(self) -> None:
        for average in self._averages:
            vars(average).setdefault("update_parameters", MethodType(update_parameters, average))

    def unwatch(self) -> bool:
        """Return whether any parameter was being watched."""
        if self._copies:
            self._copies.clear()
        for average in self._averages if self.run is None else []:
            if getattr(vars(average).get("update_parameters"), "__func__", None) is update_parameters:
                del average.update_parameters
        if not self._classes:
            return False
        _watchers.discard(self)
        while self._classes:
            param, kind = self._classes.popitem()
            param.__class__ = kind
        return True

    def _upcast(self, name: str) -> None:
        if (param := self.params.get(name)) is not None and param.dtype in HALF:
            self._former.setdefault(param.untyped_storage(), []).append((name, extent(param)))
            _point(param, param.detach().float())
            vars(self).pop("_by_storage", None)
            vars(self).pop("_followers", None)
        self.upcast.append(name)

    # What is remembered.

    def amended(self, plan: Plan) -> Plan:
        """Return `plan`, saying of each upcast parameter that it is stored in fp32."""
        if not self.upcast:
            return plan
        named = named_parameters(plan.roots)
        upcast = {named[name] for name in self.upcast if name in named}
        changed = {
            name: replace(entry, stored=torch.float32, why="updated by hand")
            for name, entry in plan.entries.items()
            if named.get(name) in upcast and entry.stored in HALF
        }
        return replace(plan, entries={**plan.entries, **changed}) if changed else plan

    def state_dict(self) -> StateDict:
        return {
            "widened": list(self.upcast),  # the key in stored checkpoints
            "due": sorted(self._due),
            "passes": self._passes,
            "last_write": dict(self._last_write),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Call this before the weights are loaded, or they are rounded."""
        for name in state.get("widened", ()):
            if name not in self.upcast:
                self._upcast(name)
        self._due = dict.fromkeys(name for name in state.get("due", ()) if name in self._untrained)
        self._passes, self._last_write = state.get("passes", 0), dict(state.get("last_write", {}))


def update_parameters(average: AveragedModel, model: nn.Module) -> None:
    """torch's own method raises, out of any mode's sight, if the average has another dtype than the model."""
    pairs = zip(average.parameters(), model.parameters(), strict=False)
    alike = [theirs.detach().to(own.dtype) for own, theirs in pairs]
    view: Any = SimpleNamespace(parameters=lambda: alike, buffers=model.buffers)
    type(average).update_parameters(average, view)


class _Watched:
    """Mixed into the class of a watched parameter, and of the views that the user's code takes of it."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        with no_subclass_torch_function():
            call = Call(op_name(func), func, args, kwargs or {})
            if torch.compiler.is_compiling() or not _is_called_by_user():
                return call.run()
            watchers = list(_watchers)
            run: Run = Call.run
            for each in watchers:
                run = partial(each.see, run)
            result = run(call)
            if isinstance(result, Tensor) and not isinstance(result, _Watched | nn.Parameter):
                storage = storage_of(result)
                if storage is not None and any(storage in each._copies or each._name_of(result) for each in watchers):
                    result.__class__ = _watched(type(result))
            return result

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _as_plain(self, lambda tensor: tensor.__reduce_ex__(protocol))

    def __repr__(self) -> str:
        return _as_plain(self, repr)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return _as_plain(self, partial(deepcopy, memo=memo))


@cache
def _watched(kind: type) -> type:
    return type(kind.__name__, (_Watched, kind), {"__slots__": ()})


def _as_plain(tensor: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy or a file gets no part of the watched class."""
    watched, tensor.__class__ = type(tensor), type(tensor).__bases__[1]
    try:
        return function(tensor)
    finally:
        tensor.__class__ = watched


def _is_called_by_user() -> bool:
    """Our own writes, which load a checkpoint or swap an average in, are no teacher's updates."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (
        frame.f_globals.get("__name__", "").partition(".")[0] == "torch" or frame.f_code is update_parameters.__code__
    ):
        frame = frame.f_back
    return frame is None or is_user_frame(frame)


def _point(tensor: Tensor, values: Tensor) -> None:
    """Make `tensor` an alias of `values`, dtype and all."""
    tensor.data = values
    vars(tensor).update(vars(values))  # where a wrapper subclass keeps its values
