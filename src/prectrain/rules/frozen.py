"""Frozen half-precision parameters that the code updates by hand, as a momentum teacher is.

No optimizer keeps their small updates, so they are held in fp32 once they are written to. Inside a pass, the mode
sees the write coming. A write in a callback or an own loop shows only afterwards, and counts when it is repeated,
since loading weights is a write too.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prectrain.base.tensors import widen
from prectrain.precision.calls import Call, Run
from prectrain.precision.plan import Plan
from prectrain.precision.policy import HALF, dtype_name
from prectrain.rules.reporter import Reporter

_UPDATES = ("add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv", "addmm", "copy", "index_add", "index_copy")
WRITES = frozenset(
    (
        *(f"{prefix}{name}_" for name in _UPDATES for prefix in ("", "_foreach_")),
        *("add", "sub", "mul", "lerp", "addcmul"),  # with out=
        *("multiply_", "subtract_", "scatter_add_", "index_put_", "indexed assignment", "__set__"),
    )
)
_PERIOD = 256  # passes. Writes between passes are looked for throughout the first period, and then
_WATCHED = 16  # for this many passes of each.


class FrozenWrites:
    """
    Attributes:
        widened: the names of the parameters that are now held in fp32.
        due: those that will be from the next pass.
    """

    def __init__(self, roots: Mapping[str, nn.Module], report: Reporter) -> None:
        self.report = report
        named = {name: param for key, root in roots.items() for name, param in root.named_parameters(key)}
        named = {name: param for name, param in named.items() if _is_plain(param)}
        self.params = {n: p for n, p in named.items() if p.dtype in HALF and not p.requires_grad}
        trained = {param.shape for param in named.values() if param.requires_grad}
        self._followers = [name for name, param in self.params.items() if param.shape in trained]
        self.widened: list[str] = []
        self.due: set[str] = set()
        self._passes = 0
        self._last_write: dict[str, int] = {}  # the pass before which each was last written unseen
        self._stamps: dict[str, tuple[int, int]] = {}
        self._armed: list[str] = []
        self._owners = WeakIdKeyDictionary()  # by storage, which `.data` and `detach()` share
        self._lerp: torch.library.Library | None = None

    @property
    def is_undecided(self) -> bool:
        """Whether the next passes may still widen a parameter that is written at every step."""
        return bool(self.due) or (bool(self._followers) and self._passes < 3)

    def run(self, then: Run, call: Call) -> Any:
        if not torch.compiler.is_compiling():
            written = call.args[0] if call.name.startswith("_") and call.args else call.destination
            for tensor in written if isinstance(written, list | tuple) else (written,):
                if isinstance(tensor, Tensor) and tensor.dtype in HALF and not tensor.requires_grad:
                    self._before_write(call, tensor)
        if self.widened and "lerp" in call.name and call.tensors()[0].dtype == torch.float32:
            call = call.map(widen)  # the student's weights are still in half precision
        return then(call)

    def _before_write(self, call: Call, tensor: Tensor) -> None:
        assigns = call.name == "__set__"
        if assigns and call.func.__self__.__name__ != "data":
            return
        name = None
        with suppress(RuntimeError):  # sparse tensors, and those inside vmap, have no storage
            name = self._owners.get(_inner(tensor).untyped_storage())
        if name is None or (param := self.params[name]).requires_grad:
            return
        if name not in self.widened:
            self._report(call.name.replace("__set__", "assignment to .data"), name)
            # Private: a count above 1 means that autograd has saved the parameter, or that it has views.
            if assigns or param._use_count() > 1:  # type: ignore[attr-defined]
                self.due.add(name)
                return
            self._widen(name)
        if tensor is not param and not assigns:
            _point(tensor, param.detach().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))

    def _report(self, op: str, name: str) -> None:
        short, module = dtype_name(self.params[name].dtype), name.partition(".")[0]
        what = f"held the frozen weights of {module!r} in fp32, as {short} loses small updates"
        self.report.repaired(op, what, f"pass layers={{{module!r}: 'fp32'}}")

    def _widen(self, name: str) -> None:
        if (param := self.params.get(name)) is not None:
            _point(param, param.detach().float())
        self.widened.append(name)

    def amended(self, plan: Plan) -> Plan:
        """Return `plan`, saying of each widened parameter that it is stored in fp32."""
        if not self.widened:
            return plan
        named = {
            name: param
            for key, root in plan.roots.items()
            for name, param in root.named_parameters(key, remove_duplicate=False)
        }
        held = {named[name] for name in self.widened if name in named}
        changed = {
            name: replace(entry, stored=torch.float32, why="updated by hand")
            for name, entry in plan.entries.items()
            if named.get(name) in held and entry.stored in HALF
        }
        return replace(plan, entries={**plan.entries, **changed}) if changed else plan

    def start_pass(self, training: bool) -> None:
        """Widen what has been written since the last pass."""
        self.look()
        due, self.due = sorted(self.due - set(self.widened)), set()
        for name in due:
            self._widen(name)
        self._passes += training

    def end_pass(self) -> None:
        """Make storages copy-on-write with no second owner. A write clears that mark, and copies nothing.

        Only this private feature shows a write through `.data`, which has a version counter of its own. Saving
        clears the mark too, so it is used only on parameters that have a trained one to follow.
        """
        if self._followers and self._is_watching():
            self._armed = []
            for name in self._followers:
                param = _inner(self.params[name])
                with suppress(RuntimeError):  # mapped and shared memory cannot be marked
                    if param.dtype in HALF and (param.is_cpu or param.is_cuda):
                        torch._lazy_clone(param)
                        self._armed.append(name)

    def _is_watching(self) -> bool:
        return self._passes < _PERIOD or self._passes % _PERIOD < _WATCHED

    def look(self) -> None:
        """Note which parameters have been written since the last look."""
        if not self.params or (self._stamps and not self._is_watching()):
            return
        is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
        cleared = {name for name in self._armed if not is_marked(_inner(self.params[name]))}
        self._armed = []
        for name, param in self.params.items():
            stamp = param._version, _inner(param).data_ptr()  # asking for the address clears the mark
            known, self._stamps[name] = self._stamps.get(name), stamp
            if param.dtype not in HALF or param.requires_grad or (stamp == known and name not in cleared):
                continue
            self._owners[_inner(param).untyped_storage()] = name
            if known is None or name in self.due:
                continue
            if 0 < self._passes - self._last_write.get(name, -_PERIOD) <= _WATCHED * 4:
                self._report("an update between steps", name)
                self.due.add(name)
                self._lerp = self._lerp or _promoting_lerp(param)
            self._last_write[name] = self._passes

    def state_dict(self) -> dict[str, Any]:
        self.look()  # before the save itself clears the marks
        return {
            "widened": list(self.widened),
            "due": sorted(self.due),
            "passes": self._passes,
            "last_write": dict(self._last_write),
            "between_passes": self._lerp is not None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call this before the weights are loaded, or they are rounded."""
        for name in state.get("widened", ()):
            if name not in self.widened:
                self._widen(name)
        self.due = set(state.get("due", ())) & set(self.params)
        self._passes, self._last_write = state.get("passes", 0), dict(state.get("last_write", {}))
        self._stamps, self._armed = {}, []
        if state.get("between_passes") and self.params:
            self._lerp = _promoting_lerp(next(iter(self.params.values())))


def _inner(tensor: Tensor) -> Tensor:
    """Return the tensor that holds the values. On a device written in Python, each tensor wraps another."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return tensor if flatten is None else getattr(tensor, flatten()[0][0])


def _is_plain(param: Tensor) -> bool:
    """Lazy, sparse and quantised parameters are not, and FSDP alone may replace the shards of its own."""
    if nn.parameter.is_lazy(param) or hasattr(param, "placements") or param.layout != torch.strided:
        return False
    inner = _inner(param)
    return type(inner) in (Tensor, nn.Parameter) and (inner.dtype, inner.shape) == (param.dtype, param.shape)


def _point(tensor: Tensor, values: Tensor) -> None:
    """Make `tensor` an alias of `values`, dtype and all."""
    tensor.data = values
    vars(tensor).update(vars(values))  # what `_inner` finds


_LERPS = (".{}", "_.{}", ".{}_out")
_LIBRARIES: "weakref.WeakValueDictionary[str, torch.library.Library]" = weakref.WeakValueDictionary()


def _promoting_lerp(param: Tensor) -> torch.library.Library:
    """Let `teacher.lerp_(student, rate)` mix dtypes, as `add_` does, for as long as the result is kept.

    It worked while both were in half precision, and between passes there is no mode to repair it.
    """
    device_type = _inner(param).device.type
    if (library := _LIBRARIES.get(device_type)) is None:
        library = _LIBRARIES[device_type] = torch.library.Library("aten", "IMPL")
        key = torch._C._dispatch_key_for_device(device_type)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is overridden, which is the intent
            for name in (f"lerp{form}".format(kind) for form in _LERPS for kind in ("Scalar", "Tensor")):
                with suppress(RuntimeError):  # a device need not have every form
                    stock = torch.library.get_kernel(f"aten::{name}", key).call_boxed
                    library.impl(name, _promoting(stock, in_place=name.startswith("lerp_")), key, with_keyset=True)
    return library


def _promoting(stock: Callable[..., Tensor], in_place: bool) -> Callable[..., Tensor]:
    def kernel(keyset: Any, start: Tensor, end: Tensor, weight: Any, **out: Tensor) -> Tensor:
        if start.dtype != end.dtype and torch.float32 in (start.dtype, None if in_place else end.dtype):
            start, end, weight = (widen(start), widen(end), widen(weight) if torch.is_tensor(weight) else weight)
        return stock(keyset, start, end, weight, **out)

    return kernel
