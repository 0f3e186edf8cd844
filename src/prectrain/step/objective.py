"""Calling a model, and the default reading of its output and of a loss."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.modules import is_stock
from prectrain.base.tensors import describe, widen

_LAYOUT = (
    "By default a batch is (inputs, *targets), a mapping of inputs is passed as keywords, and the loss is "
    "loss_fn(output, *targets). Name the parts with inputs= and targets=, or override "
    "Trainer.forward(batch) or compute_loss(batch)."
)


def call_model(model: nn.Module, inputs: Any) -> Any:
    """A mapping is passed as keywords, and a tuple is spread if `forward` cannot take it whole."""
    if isinstance(inputs, Tensor):
        return call_checked(model, inputs)
    if isinstance(inputs, Mapping):
        return call_checked(model, **inputs)
    is_sequence = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    if is_sequence and _mismatch(model, (inputs,), {}):
        return call_checked(model, *inputs)
    return call_checked(model, inputs)


def call_checked(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`, and explain it if the arguments do not fit its signature."""
    try:
        return fn(*args, **kwargs)
    except TypeError as error:
        if not (mismatch := _mismatch(fn, args, kwargs)):
            raise
        name = f"{type(fn).__name__}.forward" if isinstance(fn, nn.Module) else getattr(fn, "__qualname__", repr(fn))
        given = f"the keywords {', '.join(kwargs)}" if kwargs else f"{len(args)} arguments ({describe(args, 'args')})"
        raise PrectrainError(
            f"The batch at {user_line()} does not fit {name}, which was given {given}: {mismatch}.\n{_LAYOUT}"
        ) from error


def signature_of(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
    except (TypeError, ValueError):
        return None


def _mismatch(fn: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    if (signature := signature_of(fn)) is None:
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return f"{error} (it takes {', '.join(signature.parameters) or 'nothing'})"
    return None


def prediction(output: Any) -> Any:
    """The part of an output that stock losses and metrics take."""
    if isinstance(output, Tensor):
        return output
    if (
        isinstance(output, (tuple, list))
        and output
        and isinstance(output[0], Tensor)
        and not isinstance(output, PackedSequence)
    ):
        return output[0]
    return getattr(output, "logits", output)


def is_stock_loss(loss_fn: Any) -> bool:
    while isinstance(loss_fn, partial):
        loss_fn = loss_fn.func
    if isinstance(loss_fn, nn.Module):
        return is_stock(loss_fn)
    return (getattr(loss_fn, "__module__", None) or "").startswith("torch.nn.")


def own_loss(output: Any) -> Any:
    """The loss in the output of a model that computes its own, or None."""
    if isinstance(output, Mapping):
        scalars = {key: value for key, value in output.items() if _is_scalar(value)}
        return scalars if "loss" in scalars or (scalars and len(scalars) == len(output)) else None
    if isinstance(output, tuple | list) and output:
        return output if all(map(_is_scalar, output)) else own_loss(output[0]) if _is_scalar(output[0]) else None
    output = getattr(output, "loss", output)
    return output if _is_scalar(output) else None


def no_loss(output: Any) -> PrectrainError:
    return PrectrainError(
        f"There is no loss_fn at {user_line()}, and the model returned no loss ({describe(output, 'output')}).\n"
        "Pass loss_fn=, give the model its labels in a batch that is a mapping, or override compute_loss. "
        "For a model that returns a loss only in training, override eval_step."
    )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def loss_terms(loss: Any) -> tuple[Tensor, dict[str, Any]]:
    """Return what to optimise, and each term by name with the total under "loss"."""
    if isinstance(loss, Tensor):
        total = _scalar(loss, "The loss")
        return total, {"loss": total}
    if isinstance(loss, Mapping) and loss:
        terms = {str(key): value for key, value in loss.items()}
    elif isinstance(loss, tuple | list) and loss:
        names = getattr(loss, "_fields", None) or [f"loss_{index}" for index in range(len(loss))]
        terms = dict(zip(names, loss, strict=True))
    else:
        terms = {"loss": loss}
    if "loss" in terms:
        total = _scalar(terms["loss"], "The loss")
        terms = {key: value for key, value in terms.items() if _is_scalar(value) or isinstance(value, int | float)}
    else:
        parts = [v if isinstance(v, int | float) else _scalar(v, f"The loss term {k!r}") for k, v in terms.items()]
        total = _scalar(sum(parts[1:], parts[0]), "The loss")  # type: ignore[operator]
    return total, {**terms, "loss": total}


def _scalar(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise PrectrainError(
            f"{what} at {user_line()} is a {type(value).__name__}, which has no gradient. "
            "Return a tensor, without .item(), or a tuple or dict of tensors."
        )
    if value.dim() == 0:
        return widen(value)
    if value.numel() != 1:
        raise PrectrainError(
            f"{what} at {user_line()} has shape {tuple(value.shape)}, but must be a scalar. "
            "Take its .mean(), or use reduction='mean'."
        )
    return widen(value).reshape(())
