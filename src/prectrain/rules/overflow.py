"""fp16 products and sums that are infinite although their operands are finite. `1 / inf` often hides them.

Such a call is redone in fp32, and its call site is remembered, so that it runs in fp32 from then on. On a CPU each
eager call is checked, since reading a value makes nobody wait. Elsewhere, and under compile, only the first pass and
the one after a non-finite step search. That schedule is part of the state, so a resumed run searches where the
uninterrupted one did.
"""

import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from prectrain.base import torch_internals
from prectrain.precision.calls import Call, Run
from prectrain.precision.plan import Plan
from prectrain.rules import casts
from prectrain.rules.ranges import FP16_MAX
from prectrain.rules.reporter import Reporter, probing
from prectrain.rules.rule import RuleSet, Stage, repairs_fp16, rule

_PRODUCTS = ("mul", "multiply", "matmul", "mm", "bmm", "mv", "dot", "inner", "outer", "vecdot", "einsum")
_OTHER_PRODUCTS = ("tensordot", "addmm", "baddbmm", "addcmul", "div", "divide", "true_divide")
_SUMS = ("add", "sub", "rsub", "subtract", "add_")
# These give fp16 only where the code has turned autocast off.
_LISTED = ("sum", "cumsum", "prod", "cumprod", "norm", "vector_norm", "var", "pow", "square", "exp")
_HEADROOM = 4  # a product this near the limit will pass it before the next search
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))


def call_site() -> str:
    """Return the innermost line outside torch and prectrain, with no folder, so that it holds on other machines."""
    lines: Iterable[tuple[str, int | None]] | None = torch_internals.traced_stack()
    if lines is None or torch.compiler.is_exporting():
        lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1)))
    for file, line in lines:
        if not file.startswith(_LIBRARIES) or file.startswith(_LIBRARIES[1] + "models"):
            return f"{os.path.basename(file).partition('>')[0]}:{line}"  # generated code is numbered anew
    return ""


class _Memory:
    """What is known of training passes, or of passes without gradients."""

    def __init__(self) -> None:
        self.sites: dict[str, tuple[str, ...]] = {}  # by operation
        self.search = True


class Overflows(RuleSet):
    def __init__(self, plan: Plan, report: Reporter) -> None:
        super().__init__(plan, report)
        self.on_cpu, self.applies = plan.device.type == "cpu", repairs_fp16(plan)
        # Apart, so that how often a run is evaluated has no effect on how it trains.
        self._training, self._evaluation = _Memory(), _Memory()
        self._current = self._training
        self._found: list[tuple[_Memory, str, str]] = []
        self.finds = 0
        self.searching = False
        self.sites: dict[str, tuple[str, ...]] = {}  # those in force

    def will_search(self, training: bool) -> bool:
        return self.applies and (self._training if training else self._evaluation).search

    def search_again(self) -> None:
        self._training.search = True

    def start_pass(self, training: bool) -> None:
        """New sites wait until now, since a checkpointed block must repeat its calls exactly."""
        if not self.applies:
            return
        self._remember()
        self._current = self._training if training else self._evaluation
        self.searching, self._current.search = self._current.search, False
        self.sites = self._current.sites

    def _remember(self) -> None:
        for memory, op, site in self._found:
            for each in {memory, self._evaluation}:
                each.sites = {**each.sites, op: tuple(sorted({*each.sites.get(op, ()), site}))}
        self._found.clear()

    @rule(*_PRODUCTS, *_OTHER_PRODUCTS, *_SUMS, *_LISTED, when=repairs_fp16, stage=Stage.OVERFLOW, by_value=True)
    def arithmetic(self, run_next: Run, call: Call) -> Any:
        if call.kwargs.get("out") is not None:  # as inductor's code calls its products
            return run_next(call)
        if call.name in self.sites and call_site() in self.sites[call.name]:
            return _without_overflow(run_next, call)
        if torch.compiler.is_compiling() or not (self.on_cpu or self.searching):
            return run_next(call)
        if call.name == "add_":
            return self._add_in_place(run_next, call)
        result = run_next(call)
        return self._repair(run_next, call) if _overflowed(call, result) else result

    def _add_in_place(self, run_next: Run, call: Call) -> Any:
        """Only `scores += mask` can be repaired, since the destination must stay fp16."""
        destination, mask = call.args[0], call.get(1, "other")
        if destination.dtype == torch.float16 and isinstance(mask, Tensor) and mask.dtype == torch.float16:
            low, high = _extremes(mask)
            if high <= 0 and -FP16_MAX <= low < -FP16_MAX / 2 and _extremes(destination)[0] + low < -FP16_MAX:
                return self._repair(run_next, call)
        return run_next(call)

    def _repair(self, run_next: Run, call: Call) -> Any:
        if call.name == "add_":
            self.report.repaired(call.name, "kept masked scores within fp16's range", "mask with -1e4")
        else:
            what = "ran it in fp32, as the result is too large for fp16"
            self.report.repaired(call.name, what, "call .float() on its input")
        self.finds += 1
        self._found.append((self._current, call.name, call_site()))
        return _without_overflow(run_next, call)

    def state_dict(self) -> dict[str, Any]:
        sites = {(op, site) for op, known in self._training.sites.items() for site in known}
        sites |= {(op, site) for memory, op, site in self._found if memory is self._training}
        return {"sites": sorted(map(list, sites)), "search": self._training.search}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._training, self._evaluation = _Memory(), _Memory()
        self.finds += 1
        self._training.search = state.get("search", True)
        self._found = [(self._training, op, site) for op, site in state.get("sites", ())]


def _without_overflow(run_next: Run, call: Call) -> Any:
    if call.name == "add_":
        return run_next(call).clamp_(min=-FP16_MAX) if call.args[0].dtype == torch.float16 else run_next(call)
    return run_next(call.in_fp32())


def _extremes(tensor: Tensor) -> tuple[float, float]:
    with probing():
        low, high = tensor.aminmax()
        return float(low), float(high)
    return 0.0, 0.0


def _overflowed(call: Call, result: object) -> bool:
    if not isinstance(result, Tensor) or result.dtype != torch.float16:
        return False
    low, high = _extremes(result) if result.numel() else (0, 0)
    # Masks lie at the lower limit on purpose.
    if low >= -FP16_MAX and high <= (FP16_MAX if call.name in _SUMS else FP16_MAX / _HEADROOM):
        return False
    if call.destination is not None or call.kwargs.get("dtype") is not None:
        return False
    if call.name in casts.WITH_WEIGHTS and casts.parameters_in(call):  # that is a matter for `layers`
        return False
    with probing():
        exact = call.in_fp32().run()
        too_large = (exact < -FP16_MAX) | (exact > (FP16_MAX if call.name in _SUMS else FP16_MAX / _HEADROOM))
        return bool(((too_large | ~result.isfinite()) & exact.isfinite()).any())
    return False
