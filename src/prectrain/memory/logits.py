"""Logits that are never held: a large linear head and its cross entropy, computed a chunk of rows at a time.

Inside `ChunkedLoss`, the head returns a stand-in. Casts, reshapes and elementwise arithmetic on it only extend the
formula for a chunk, and the cross entropy runs that formula. Any other use computes the real tensor after all.
"""

import inspect
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prectrain.base.tensors import upcast_half
from prectrain.base.torch_internals import (
    make_wrapper_subclass,
    no_torch_function,
    tree_leaves,
    tree_map_only,
    view_base,
)

_FEWEST_CLASSES = 1000
_MOST_HEADS = 3  # of one width. More linear layers than that are in repeated blocks
_FEWEST_ROWS = 128  # in a chunk. With fewer, reading the weight takes longer than multiplying by it

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_leaf", "_base")
_FLAGS = ("is_cpu", "is_cuda", "is_meta", "is_mps", "is_nested", "is_sparse", "is_quantized")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, *_FLAGS)),
    *(getattr(Tensor, name) for name in _METHODS),
    *(torch.is_floating_point, torch.is_complex, torch.numel),
}
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_TRANSPOSES = ("transpose", "permute", "movedim", "swapaxes", "mT")
_MATRIX_TRANSPOSE = inspect.getattr_static(Tensor, "mT").__get__
_CASTS = ("float", "double", "half", "bfloat16", "to", "type", "type_as")
_ARITHMETIC = (
    *("add", "sub", "mul", "div", "truediv", "radd", "rsub", "rmul", "multiply", "divide", "true_divide", "neg"),
    *("tanh", "sigmoid", "softsign", "clamp", "clip", "abs", "pow", "square", "sqrt", "rsqrt"),
)
_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_EINSUM = re.compile(r"([\w.]+)(\w),(?:(\w)\2->\1\3|\2(\w)->\1\4)")  # as "btd,vd->btv" and "btd,dv->btv"


class _Formula(NamedTuple):
    """Logits as `compute(rows, shared)`. Each of `rows` has the logits' leading axes, so a chunk is a slice of them."""

    rows: tuple[Tensor, ...]
    shared: tuple[Tensor, ...]
    compute: Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (*self.rows, *self.shared)

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "_Formula":
        return self._replace(rows=tuple(map(change, self.rows)))

    def then(self, function: Callable[[Tensor], Tensor]) -> "_Formula":
        compute = self.compute
        return self._replace(compute=lambda rows, shared: function(compute(rows, shared)))


class ChunkedLoss(TorchFunctionMode):
    """Makes stand-ins for the results of large heads.

    Attributes:
        used: whether a loss has been computed in chunks.
        grad_mode: that of the pass. Nothing is deferred under the other, as inside a custom autograd function,
            since a formula does not say where its gradient stops.
    """

    def __init__(self, widths: Collection[int], sharded: bool = False, share: float = 0.0) -> None:
        """A head has one of `widths`, and a chunk that `share` of its rows. `sharded` weights are freed after use."""
        super().__init__()
        self.widths, self.sharded, self.share, self.used = widths, sharded, share, False
        self.grad_mode = torch.is_grad_enabled()
        self._made: list[weakref.ref[Logits]] = []

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() == self.grad_mode:
            linear = _as_linear(func, args, kwargs or {})
            if linear and self._is_head(*linear[:2]):
                return self._head(*linear)
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None:
            self.copy_weights()

    def _is_head(self, hidden: Tensor, weight: Tensor) -> bool:
        if not (_is_ordinary(hidden) and _is_ordinary(weight)) or weight.ndim != 2 or hidden.ndim < 2:
            return False
        if len(weight) not in self.widths or hidden.is_nested or hidden.shape[-1] != weight.shape[1]:
            return False
        is_dense = hidden.layout == weight.layout == torch.strided and hidden.is_floating_point()
        return is_dense and hidden.shape[:-1].numel() > self._chunk_size(hidden)

    def _chunk_size(self, hidden: Tensor) -> int:
        """The temporaries of the smallest chunk take about as much as the head's optimizer state."""
        return max(hidden.shape[-1] // 2, _FEWEST_ROWS, math.ceil(hidden.shape[:-1].numel() * self.share))

    def chunks(self, rows: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(each.flatten(0, -2).split(self._chunk_size(rows[0])) for each in rows), strict=True)

    def _head(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        operands, kind = [hidden, weight] if bias is None else [hidden, weight, bias], hidden.device.type
        if torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64:
            operands = [each.to(torch.get_autocast_dtype(kind)) for each in operands]
        if len({(each.dtype, each.device) for each in operands}) > 1:
            return F.linear(hidden, weight, bias)  # which raises what it always does
        hidden, *shared = operands
        if self.sharded:
            shared = [each.clone() for each in shared]
        formula = _Formula((hidden,), tuple(shared), lambda rows, shared: F.linear(*rows, *shared))
        return self.stand_in(formula, (F.linear, (hidden, *shared), {}))

    def stand_in(self, formula: _Formula, call: "_Call", swapped: bool = False) -> "Logits":
        with _plainly(formula.rows[0]):
            logits: Logits = _StandIn.apply(formula, self, swapped, *formula.operands)
        logits.owner, logits.formula, logits.call, logits.swapped = self, formula, call, swapped
        self._made.append(weakref.ref(logits))
        return logits

    def _pending(self) -> Iterator["Logits"]:
        return (logits for made in self._made if (logits := made()) is not None)

    def compute_all(self) -> None:
        """Compute every stand-in in order, so that views share memory and a later write reaches only those."""
        for logits in self._pending():
            func, args, kwargs = logits.call
            with _plainly(logits.formula.rows[0]), torch.set_grad_enabled(logits.requires_grad):
                args, kwargs = tree_map_only(Logits, lambda each: each.value, (args, kwargs))
                logits.value = func(*args, **kwargs)
            del logits.call, logits.formula
        self._made = []

    def copy_weights(self) -> None:
        """Give the stand-ins that the user still holds their own weights, since an update may come before their use."""
        copies: dict[int, Tensor] = {}

        def own(tensor: Tensor) -> Tensor:
            if not isinstance(view_base(tensor), nn.Parameter):
                return tensor
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.clone()
            return copies[id(tensor)]

        with no_torch_function(), torch.enable_grad():
            for logits in self._pending():
                logits.call = tree_map_only(Tensor, own, logits.call)
                logits.formula = logits.formula._replace(shared=tuple(map(own, logits.formula.shared)))


def _as_linear(func: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, ...] | None:
    """Return the arguments with which `F.linear` gives the result of a call, if there are any."""
    if func is F.linear:
        return (*args, *(kwargs[name] for name in ("input", "weight", "bias") if name in kwargs))
    if func is torch.einsum and len(args) == 3 and (product := _EINSUM.fullmatch(str(args[0]).replace(" ", ""))):
        return args[1], args[2] if product[3] else args[2].t()
    if func in _PRODUCTS and not kwargs and _is_ordinary(args[1]) and args[1].ndim == 2:
        return (args[0], args[1].t()) if args[1].layout == torch.strided else None
    return None


def _is_ordinary(value: object) -> bool:
    """A quantized or distributed weight has a product of its own. A trial's stand-in for a weight has not."""
    kind = type(value)
    return kind in (Tensor, nn.Parameter) or (kind is not Logits and kind.__module__.startswith("prectrain."))


def head_widths(roots: Iterable[nn.Module]) -> set[int]:
    """Return the numbers of classes that the model's large heads may have. Two vocabularies may differ in size."""
    modules = [module for root in roots for module in root.modules()]
    linears = [module for module in modules if isinstance(module, nn.Linear)]
    matrices = (param for module in modules for param in module.parameters(recurse=False))
    widths = {max(param.shape) for param in matrices if not nn.parameter.is_lazy(param) and param.ndim == 2}
    outputs, inputs = Counter(each.out_features for each in linears), {each.in_features for each in linears}
    least = max(_FEWEST_CLASSES, max(widths, default=0) // 2)
    return {width for width in widths - inputs if width >= least and outputs[width] <= _MOST_HEADS}


_Call = tuple[Callable[..., Tensor], Sequence[Any], dict[str, Any]]


class Logits(Tensor):
    """A stand-in for logits.

    Attributes:
        call: what makes the real tensor.
        swapped: whether the classes are on axis 1 of three, as `cross_entropy` takes a sequence.
        value: the real tensor, once something has needed it.
    """

    owner: ChunkedLoss
    formula: _Formula
    call: _Call
    swapped: bool
    value: Tensor | None = None

    def computed(self) -> Tensor:
        if self.value is None:
            self.owner.compute_all()
        assert self.value is not None
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Logits)]
        if all(each.value is None for each in given):
            with no_torch_function():
                result = func(*args, **kwargs) if func in _METADATA else _deferred(given[0], (func, args, kwargs))
            if result is not NotImplemented:
                return result
        args, kwargs = tree_map_only(Logits, Logits.computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by code that goes round `__torch_function__`. The gradient then comes to `_StandIn`."""
        args, kwargs = tree_map_only(Logits, lambda each: each.computed().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _deferred(logits: Logits, call: _Call) -> Any:
    """Return the result of a call on `logits` without computing them whole, or NotImplemented."""
    func, args, kwargs = call
    name = "mT" if func == _MATRIX_TRANSPOSE else getattr(func, "__name__", "")
    name = name[2:-2] if name.startswith("__") else name  # one that works in place keeps its underscore
    if name == "aminmax" and len(args) == 1 and not kwargs:  # fp16's check for an overflow
        rows, shared, compute = logits.formula
        with torch.no_grad():
            parts = [compute(chunk, shared).aminmax() for chunk in logits.owner.chunks(rows)]
        return torch.stack([extreme for part in parts for extreme in part]).aminmax()
    if torch.is_grad_enabled() != logits.owner.grad_mode:
        return NotImplemented
    if func in (F.cross_entropy, F.nll_loss):
        return _loss(func, inspect.signature(func).bind(*args, **kwargs))
    if name == "register_hook" and getattr(args[1], "__module__", "").startswith("torch.distributed.fsdp"):
        # It only asks to know when the backward pass gets here.
        handles = [each.register_hook(args[1]) for each in logits.formula.operands if each.requires_grad]
        return handles[0]
    is_first = bool(args) and args[0] is logits
    formula, swapped = None, logits.swapped
    if name in _CASTS and is_first:
        formula = _cast(logits, call)
    elif swapped:
        formula = logits.formula if name == "contiguous" else None
    elif name == "log_softmax" and is_first and _is_fp32_over_classes(logits, call):
        formula = logits.formula.then(lambda chunk: chunk.log_softmax(-1))
    elif name in _ARITHMETIC:
        formula = _elementwise(logits, call)
    elif name == "getitem" and is_first:
        formula = _indexed(logits, args[1])
    elif name in (*_RESHAPES, *_TRANSPOSES) and is_first:
        shaped = func(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args[1:], **kwargs)
        if name in _TRANSPOSES:
            swapped = shaped.ndim == 3 and shaped.stride(1) == 1 and shaped.transpose(1, 2).is_contiguous()
            formula = logits.formula if swapped and shaped.shape[1] == logits.shape[2] else None
        elif shaped.ndim > 1 and (shaped.shape[-1], shaped.dtype) == (logits.shape[-1], logits.dtype):
            formula = logits.formula.with_rows(lambda rows: rows.reshape(*shaped.shape[:-1], rows.shape[-1]))
    return NotImplemented if formula is None else logits.owner.stand_in(formula, call, swapped)


def _is_fp32_over_classes(logits: Logits, call: _Call) -> bool:
    _, args, kwargs = call
    axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
    dtype = kwargs.get("dtype", args[2] if len(args) > 2 else None) or logits.dtype
    return logits.dtype == dtype == torch.float32 and axis in (-1, logits.ndim - 1)


def _cast(logits: Logits, call: _Call) -> _Formula | None:
    func, args, kwargs = call
    cast = func(torch.empty(0, dtype=logits.dtype, device=logits.device), *args[1:], **kwargs)
    if not isinstance(cast, Tensor) or cast.device != logits.device or not cast.is_floating_point():
        return None
    dtype = cast.dtype
    return logits.formula.then(lambda chunk: chunk.to(dtype))


def _elementwise(logits: Logits, call: _Call) -> _Formula | None:
    """The other operands may be numbers, a value for each class, or more logits, such as an adapter's."""
    func, args, kwargs = call
    if any(isinstance(value, Tensor) for value in kwargs.values()):
        return None
    parts = []
    for arg in args:
        if isinstance(arg, Logits):
            if arg.shape != logits.shape or arg.swapped:
                return None
            parts.append(arg.formula)
        elif isinstance(arg, Tensor):
            if arg.shape[:-1].numel() != 1 or arg.ndim > logits.ndim:
                return None
            parts.append(_Formula((), (arg.flatten() if arg.ndim else arg,), lambda _, shared: shared[0]))
        else:
            parts.append(_Formula((), (), lambda *_, number=arg: number))  # type: ignore[misc]
    layout = [(len(part.rows), len(part.shared), part.compute) for part in parts]  # which holds no tensor

    def compute(rows: Sequence[Tensor], shared: Sequence[Tensor]) -> Tensor:
        operands = []
        for row_count, shared_count, compute_part in layout:
            operands.append(compute_part(rows[:row_count], shared[:shared_count]))
            rows, shared = rows[row_count:], shared[shared_count:]
        return func(*operands, **kwargs)

    return _Formula(sum((part.rows for part in parts), ()), sum((part.shared for part in parts), ()), compute)


def _indexed(logits: Logits, index: Any) -> _Formula | None:
    """Rows may be picked in any way, and classes by a slice."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is ... or isinstance(item, int | slice | Tensor) for item in items):
        return None
    axes = sum(item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1 for item in items)
    classes = slice(None)
    if items and items[-1] is not ... and (axes >= logits.ndim or any(item is ... for item in items)):
        classes, items[-1] = items[-1], slice(None)
    elif items and items[-1] is ... and axes > logits.ndim:
        return None
    if not isinstance(classes, slice):
        return None
    formula = logits.formula.with_rows(lambda rows: rows[tuple(items)])
    return formula.then(lambda chunk: chunk[:, classes]) if formula.rows[0].ndim > 1 else None


def _loss(func: Callable[..., Tensor], arguments: inspect.BoundArguments) -> Any:
    arguments.apply_defaults()
    options = dict(arguments.arguments)
    logits, target, reduction = options.pop("input"), options.pop("target"), options.pop("reduction")
    weight = options["weight"]
    if not isinstance(logits, Logits) or not (logits.swapped or logits.ndim == 2):
        return NotImplemented
    if target.dtype != torch.int64 or target.shape != logits.formula.rows[0].shape[:-1] or not target.numel():
        return NotImplemented
    is_legacy = options["size_average"] is not None or options["reduce"] is not None
    if is_legacy or reduction not in ("mean", "sum", "none") or (weight is not None and weight.requires_grad):
        return NotImplemented
    inner = logits.formula.compute

    def compute(rows: Sequence[Tensor], shared: Sequence[Tensor]) -> Tensor:
        return func(upcast_half(inner(rows[:-1], shared)), rows[-1][:, 0], reduction="none", **options)[:, None]

    formula = _Formula((*logits.formula.rows, target[..., None]), logits.formula.shared, compute)
    logits.owner.used = True
    with _plainly(target):
        losses = _InChunks.apply(formula, logits.owner, *formula.operands).view(target.shape)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    counted = target != options["ignore_index"]
    return losses.sum() / (counted if weight is None else weight[target * counted] * counted).sum()


@contextmanager
def _plainly(like: Tensor) -> Iterator[None]:
    """Run a formula as it stands: the policy had its say when each call was made."""
    with no_torch_function(), torch.autocast(like.device.type, enabled=False):
        yield


class _InChunks(torch.autograd.Function):
    """Computes a formula with small results, and in the backward pass computes each chunk again."""

    @staticmethod
    def forward(ctx: Any, formula: _Formula, owner: ChunkedLoss, *operands: Tensor) -> Tensor:
        _save(ctx, formula, owner)
        results = (formula.compute(rows, formula.shared) for rows in owner.chunks(formula.rows))
        first = next(results)
        # Made at once, since small results that lay between the chunks' temporaries would fragment the heap.
        whole = first.new_empty(formula.rows[0].shape[:-1].numel(), first.shape[1])
        for place, result in zip(whole.split(len(first)), chain([first], results), strict=True):
            place.copy_(result)
        return whole

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _gradients(ctx, grads[0])
        ctx.owner.copy_weights()
        return None, None, *gradients


class _StandIn(torch.autograd.Function):
    """Puts a stand-in in the graph, for a custom autograd function, which takes it without `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, formula: _Formula, owner: ChunkedLoss, swapped: bool, *operands: Tensor) -> Tensor:
        _save(ctx, formula, owner)
        ctx.swapped = swapped
        empty = formula.compute([each.new_empty(0, each.shape[-1]) for each in formula.rows], formula.shared)
        shape = [*formula.rows[0].shape[:-1], empty.shape[-1]]
        if swapped:
            shape[1:] = reversed(shape[1:])
        return make_wrapper_subclass(Logits, shape, dtype=empty.dtype, device=empty.device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(ctx, grads[0].transpose(1, 2) if ctx.swapped else grads[0])


def _save(ctx: Any, formula: _Formula, owner: ChunkedLoss) -> None:
    ctx.save_for_backward(*formula.operands)
    ctx.row_count, ctx.compute, ctx.owner = len(formula.rows), formula.compute, owner


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """Return the gradient of each operand of a saved formula. The chunks' parts are added up in fp32."""
    operands, count, differentiable = ctx.saved_tensors, ctx.row_count, torch.is_grad_enabled()
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad[-len(operands) :]) if needed]
    dtypes = [each.dtype if index < count else _at_least_fp32(each.dtype) for index, each in enumerate(operands)]
    sums = {index: grad.new_zeros(operands[index].shape, dtype=dtypes[index]) for index in wanted}
    start = 0
    with _plainly(grad), torch.enable_grad():
        # Aliases, so that the gradient stops here even where a weight is tied to the embedding.
        shared = [each.view_as(each) for each in operands[count:]]
        for *rows, grad_rows in ctx.owner.chunks((*operands[:count], grad)):
            inputs = [(*rows, *shared)[index] for index in wanted]
            parts = torch.autograd.grad(ctx.compute(rows, shared), inputs, grad_rows, create_graph=differentiable)
            for index, part in zip(wanted, parts, strict=True):
                total = sums[index]
                (total.flatten(0, -2)[start : start + len(part)] if index < count else total).add_(part)
            start += len(grad_rows)
            del parts, part
        return [sums[index].to(each.dtype) if index in sums else None for index, each in enumerate(operands)]


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
