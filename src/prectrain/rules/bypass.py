"""Finding out that a step needs no rule, so that later steps like it can run with no function mode.

The mode costs each torch call about a microsecond. A step may go without it only if it cannot need a repair, since a
call that has failed could be repaired only by running the user's code twice. So one step is probed for each kind of
batch. It passes if no rule changed a call, and if none of the user's code that ran has a branch that a later step
might take.
"""

import dis
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from prectrain.base.errors import is_user_frame
from prectrain.base.tensors import leaves
from prectrain.precision.calls import Args, Call, Function, Kwargs, op_name
from prectrain.precision.policy import HALF
from prectrain.rules import bounds
from prectrain.rules.mode import PrecisionMode

_MOST_PROBES = 8
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_FIXED_SUBSCRIPTS = ("LOAD_CONST", "BUILD_SLICE", "BUILD_TUPLE")
_ATTENTION = "multi_head_attention_forward"  # with no mode, it may take a fused path that rounds differently


class Bypass:
    """Remembers for which kinds of batch a probe has found no need of the mode, while `modules` stay as they are."""

    def __init__(self, mode: PrecisionMode, modules: Sequence[nn.Module]) -> None:
        self.mode, self.modules = mode, modules
        self._verdicts: dict[Hashable, bool] = {}
        self._tables: list[dict[object, object]] = []  # the modules' attributes, buffers and children
        self._fingerprint: list[int] = []
        self._probes = 0  # since a pass last ran with no mode

    def forget(self) -> None:
        self._verdicts.clear()
        self._probes = 0

    def mode_for(self, batch: object) -> PrecisionMode | None:
        """Return the mode for a fast training pass on `batch`, or None if that needs none."""
        kind = _kind_of(batch)
        if (verdict := self._verdicts.get(kind)) and self._fingerprint == _fingerprint_of(self._tables):
            self._probes = 0
            return None
        if verdict:
            self._verdicts.clear()
        if kind is None or verdict is False or max(self._probes, len(self._verdicts)) >= _MOST_PROBES:
            return self.mode
        if not self._verdicts:
            attributes: list[Any] = [vars(module) for root in self.modules for module in root.modules()]
            self._tables = attributes + [v for each in attributes for v in each.values() if isinstance(v, dict) and v]
            self._fingerprint = _fingerprint_of(self._tables)
        self._probes += 1
        return _Probe(self.mode, lambda verdict: self._verdicts.update({kind: verdict}))


def _fingerprint_of(tables: list[dict[object, object]]) -> list[int]:
    """This changes when an entry is assigned, or any hook is registered."""
    return [RemovableHandle.next_id, *map(id, chain.from_iterable(map(dict.values, tables)))]


def _kind_of(batch: object) -> Hashable:
    """Return all that the rules could go by in a batch of tensors, and None for any other batch."""
    kind: list[Hashable] = list(batch) if isinstance(batch, Mapping) else []
    for leaf in leaves(batch):
        if not isinstance(leaf, Tensor):
            return None
        kind += type(leaf), leaf.dtype, leaf.device, None if leaf.is_nested else leaf.shape
    return tuple(kind)


class _Probe(PrecisionMode):
    """The mode for one pass, which also notes whether anything in that pass could need it."""

    def __init__(self, mode: PrecisionMode, report_verdict: Callable[[bool], None]) -> None:
        super().__init__(mode.rulebook, partial(_Probe._run_last, weakref.proxy(self)))  # a cycle would keep the model
        self.learned, self._report_verdict = mode.learned, report_verdict
        self._by_value = {name for rule in mode.rulebook.rules if rule.by_value for name in rule.names}
        self._ran: list[tuple[Call, object]] = []
        self._is_needed = False
        self._profiler = sys.getprofile()
        # The interpreter may still call a hook that a finalizer's frame has just removed, so it must outlive that.
        self._hook = partial(_Probe._see_frame, weakref.proxy(self))

    def __enter__(self) -> "_Probe":
        self.resume()
        return self

    def __exit__(self, *error: object) -> None:
        self.suspend()
        self._report_verdict(not (self._is_needed or self.learned or self.kept.in_use))

    def resume(self) -> None:
        super().resume()
        # The hook of a profiler that is written in C could not be put back.
        self._is_needed |= self._profiler is not None and not callable(self._profiler)
        if not self._is_needed:
            sys.setprofile(self._hook)

    def suspend(self) -> None:
        if sys.getprofile() is not self._profiler:
            sys.setprofile(self._profiler)
        super().suspend()

    def _see_frame(self, frame: FrameType, event: Any, arg: object) -> None:
        if self._profiler is not None:
            self._profiler(frame, event, arg)
        if event == "call" and _may_branch(frame):
            self._is_needed = True
            sys.setprofile(self._profiler)

    def _run_last(self, call: Call) -> object:
        result = call.run()
        self._ran.append((call, result))
        return result

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        asked = Call(op_name(func), func, args, kwargs or {})
        result = super().__torch_function__(func, types, args, kwargs)
        ran, self._ran = self._ran, []
        dtypes = {tensor.dtype for tensor in (*asked.tensors(), result) if isinstance(tensor, Tensor)}
        self._is_needed |= (
            (asked.name in self._by_value and not dtypes.isdisjoint(HALF))
            or asked.name in (_ATTENTION, "grad", "backward")
            or (asked.name in bounds.GUARDED and not isinstance(func, FunctionType))  # see `bounds.explain`
            or any(given is not result or not _is_same(call, asked) for call, given in ran)
        )
        return result


def _is_same(call: Call, other: Call) -> bool:
    return list(map(id, call.tensors())) == list(map(id, other.tensors())) and call.compute() == other.compute()


def _may_branch(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    if module.startswith("torch._dynamo"):  # the user has compiled a part, whose graph is tied to the mode
        return True
    return is_user_frame(frame) and module.partition(".")[0] not in sys.stdlib_module_names and _branches(frame.f_code)


@lru_cache(maxsize=256)
def _branches(code: CodeType) -> bool:
    """Whether `code` has a condition or a loop, or looks something up by a key that may change."""
    return "getattr" in code.co_names or any(
        now.opcode in _JUMPS or (now.opname == "BINARY_SUBSCR" and before.opname not in _FIXED_SUBSCRIPTS)
        for before, now in pairwise(dis.get_instructions(code))
    )
