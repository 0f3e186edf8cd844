"""Stepping a stock optimizer on half-precision weights as if they were fp32, in constant scratch memory.

Weights, gradients and state are widened a chunk at a time, the optimizer's own `step` runs on the widened
copies, and the results are rounded back. The optimizer itself keeps holding the model's parameters.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from prectrain.optim import rounding
from prectrain.optim.flat import Flat, Piece, batches, chunks, is_dense, laid_out_like
from prectrain.optim.rates import KINDS, MOMENTS, rule_of, starts_from_zero, step_on_device
from prectrain.optim.undo import Snapshot, masked
from prectrain.optim.update import SCALAR_STATE, Step, Update, is_one
from prectrain.precision.policy import HALF

# These treat each element alone, so any slice of a tensor can be stepped by itself. Subclasses may not.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Rprop, optim.Adagrad, optim.Adadelta, optim.ASGD),
)
TENSORWISE = (optim.Adafactor, optim.Muon, optim.SparseAdam)

Run = Callable[[list[Tensor], Any, bool], None]  # steps weights, given their state and whether they are a chunk


class ChunkedUpdate(Update):
    def _path(self) -> str:
        return "in chunks" if type(self.optimizer) in ELEMENTWISE else "one whole tensor at a time, with fp32 state"

    def why_wait(self) -> str | None:
        if not self.plan.loss_scaling:
            return None
        if type(self.optimizer) not in KINDS:
            return "only Adam, AdamW and SGD can skip a step on the device"
        if not all(rule_of(self.optimizer, group) for group in self.optimizer.param_groups):
            return "it is differentiable, or has a hyperparameter on the device"
        return None

    def waits(self, grads: Mapping[Tensor, Tensor]) -> bool:
        if super().waits(grads):
            return True
        if not self.plan.loss_scaling:
            return False
        dampened = [p for each in self.optimizer.param_groups if not starts_from_zero(each) for p in each["params"]]
        starts = any(self.optimizer.state[p].get("momentum_buffer") is None for p in dampened if p in grads)
        return starts or any(grad.is_complex() for grad in grads.values())

    def _steps_by_itself(self, grads: Mapping[Tensor, Tensor]) -> bool:
        return not self.plan.halves or not any(param.dtype in HALF for param in grads)

    def _skips_by_itself(self, group: Mapping[str, Any]) -> bool:
        """torch's fused Adam takes a flag, and counts on the device. On MPS it has ignored the flag."""
        fused = isinstance(self.optimizer, optim.Adam) and group["fused"] and self.plan.device.type != "mps"
        return bool(fused) and not (self.plan.loss_scaling and self.scheduled)

    def _step(self, step: Step) -> None:
        def all_groups(_: optim.Optimizer) -> None:
            for index, group in enumerate(self.optimizer.param_groups):
                self._step_group(
                    index, [param for param in dict.fromkeys(group["params"]) if param in step.grads], step
                )

        # torch's own wrapper fires the step hooks, once. The flag tells schedulers that a step was taken.
        with torch.no_grad():
            optim.Optimizer.profile_hook_step(all_groups)(self.optimizer)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]

    def _step_group(self, index: int, params: list[Tensor], step: Step) -> None:
        group, state = self.optimizer.param_groups[index], self.optimizer.state
        plain = [param for param in params if param.dtype not in HALF]
        half = [param for param in params if param.dtype in HALF]
        if plain and (step.finite is None or self._skips_by_itself(group)):
            self._run(group, plain, state, step.finite)
            plain = []
        if not plain and not half:
            return
        run = self._runner(index, plain + half, step)
        for batch in batches(plain):
            with masked(step.finite, [each for param in batch for each in (param, *state[param].values())]):
                run(batch, state, False)
        chunked = defaultdict(list)
        for param in half:
            if type(self.optimizer) in ELEMENTWISE and not step.grads[param].is_sparse and is_dense(param):
                chunked[param.dtype, tuple(state[param])].append(param)
            else:
                self._step_tensor(run, param, step)
        for alike in chunked.values():
            before = {param: self._conformed_state(param) for param in alike}
            grads = {param: laid_out_like(step.grads[param], param, step.grads[param].dtype) for param in alike}
            for pieces in chunks(alike):
                self._step_chunk(run, pieces, before, step._replace(grads=grads))

    def _runner(self, index: int, params: list[Tensor], step: Step) -> Run:
        group = self.optimizer.param_groups[index]
        if isinstance(step.number, Tensor) and (rule := rule_of(self.optimizer, group)):
            self._start_state(rule, params)
            return lambda weights, state, _: step_on_device(rule, group, step.rates()[index], weights, state)
        if step.finite is not None:
            self._snapshot = self._snapshot or Snapshot([self.optimizer], optim.Optimizer)
        for_chunks = group
        if params[0].is_cpu and isinstance(self.optimizer, optim.Adam) and not group["differentiable"]:
            for_chunks = {**group, "fused": True, "foreach": False}  # one pass over a chunk instead of ten

        def run(weights: list[Tensor], state: Any, is_chunk: bool) -> None:
            self._run(for_chunks if is_chunk else group, weights, state)

        return run

    def _run(self, group: dict[str, Any], params: list[Tensor], state: Any, finite: Tensor | None = None) -> None:
        """Run the optimizer's step, without hooks, on other parameters and state than its own."""
        stand_in = object.__new__(type(self.optimizer))
        vars(stand_in).update(vars(self.optimizer), param_groups=[{**group, "params": params}], state=state)
        if finite is not None:
            vars(stand_in)["found_inf"] = (~finite).float()  # as GradScaler hands it to a fused optimizer
        # torch wraps each optimizer class's step to fire hooks, which would otherwise fire once a chunk.
        inspect.unwrap(type(self.optimizer).step)(stand_in)

    def _state_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """bf16 for fp16 weights too: a squared gradient is below fp16's range."""
        if dtype not in HALF:
            return dtype
        return torch.float32 if self.weights.mode(dtype) == "master" else torch.bfloat16

    def _start_state(self, rule: str, params: list[Tensor]) -> None:
        """Give each weight all the state of a rule in MOMENTS, with its step count on the device."""
        for param in params if MOMENTS[rule] else ():
            state = self.optimizer.state[param]
            if len(MOMENTS[rule]) > 1:
                count = state.get("step", 0)
                if not isinstance(count, Tensor) or count.device != param.device:
                    state["step"] = torch.full((), float(count), dtype=torch.float32, device=param.device)
            for key in MOMENTS[rule]:
                dtype, moment = self._state_dtype(param.dtype), state.get(key)
                state[key] = (
                    torch.zeros_like(param, dtype=dtype) if moment is None else laid_out_like(moment, param, dtype)
                )

    def _conformed_state(self, param: Tensor) -> dict[str, Any]:
        state = self.optimizer.state[param]
        for key, value in state.items():
            if key not in SCALAR_STATE and isinstance(value, Tensor):
                state[key] = laid_out_like(value, param, self._state_dtype(param.dtype))
        return dict(state)

    def _step_chunk(self, run: Run, pieces: list[Piece], before: dict[Tensor, dict[str, Any]], step: Step) -> None:
        """Step slices of several weights through flat buffers, so that the kernels are few."""
        first, state = pieces[0].param, self.optimizer.state
        sizes = [piece.stop - piece.start for piece in pieces]
        weights = Flat([piece.of(piece.param) for piece in pieces])
        extra = None
        if self.weights.mode(first.dtype) in ("kahan", "master"):
            extra = Flat([piece.of(self.weights.extra_of(piece.param)) for piece in pieces])
        moments = {
            key: Flat([piece.of(state[piece.param][key]) for piece in pieces])
            for key, value in before[first].items()
            if key not in SCALAR_STATE and value is not None
        }
        # Every piece of a weight must see the step count as it was before any of them.
        scalars = [{k: v.clone() for k, v in before[piece.param].items() if k in SCALAR_STATE} for piece in pieces]
        stored = [weights, *moments.values(), *([extra] if extra else [])]

        with masked(step.finite, [*(each.flat for each in stored), *(v for each in scalars for v in each.values())]):
            wide = self.weights.widen(weights.flat, extra.flat if extra else None)
            gradient = Flat([piece.of(step.grads[piece.param]) for piece in pieces]).flat.float()
            if not is_one(step.factor):
                gradient.mul_(step.factor)
            proxies = list(wide.split_with_sizes(sizes))
            local = dict(zip(proxies, scalars, strict=True))
            for proxy, part in zip(proxies, gradient.split_with_sizes(sizes), strict=True):
                proxy.grad = part
            widened = {key: each.flat.float() for key, each in moments.items()}
            for key, moment in widened.items():
                for proxy, part in zip(proxies, moment.split_with_sizes(sizes), strict=True):
                    local[proxy][key] = part

            run(proxies, defaultdict(dict, local), True)

            for key, value in local[proxies[0]].items():
                if key in SCALAR_STATE:
                    for proxy, piece in zip(proxies, pieces, strict=True):
                        state[piece.param][key] = local[proxy][key]
                elif key not in moments and value is not None:  # made by this, the first step
                    moments[key], widened[key] = (
                        self._new_moment(key, pieces),
                        torch.cat([local[p][key] for p in proxies]),
                    )
                    stored.append(moments[key])
            for key, moment in widened.items():
                if moments[key].flat.dtype == torch.bfloat16:
                    rounding.round_dithered(moment, moments[key].flat, step.number)
                elif moment is not moments[key].flat:
                    moments[key].flat.copy_(moment)
            self.weights.round(wide, weights.flat, extra.flat if extra else None, step.noise)
        for each in stored:
            each.write_back()

    def _new_moment(self, key: str, pieces: list[Piece]) -> Flat:
        state = self.optimizer.state
        for param, start, _ in pieces:
            if start == 0:
                state[param][key] = torch.empty_like(param, dtype=self._state_dtype(param.dtype))
        return Flat([piece.of(state[piece.param][key]) for piece in pieces])

    def _step_tensor(self, run: Run, param: Tensor, step: Step) -> None:
        state, extra = self.optimizer.state[param], self.weights.extra_of(param)
        state.update({key: v.float() for key, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF})
        with masked(step.finite, [param, extra, *state.values()]):
            wide = self.weights.widen(param, extra)
            wide.grad = step.grads[param].float() * step.factor
            run([wide], {wide: state}, False)
            self.weights.round(wide, param, extra, step.noise)
