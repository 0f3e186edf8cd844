"""Writing a model, under its Trainer's policy, for use without prectrain."""

import inspect
import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError
from prectrain.base.files import atomic_write
from prectrain.base.modules import patched
from prectrain.base.tensors import count_examples, map_tensors, widen
from prectrain.run.evaluation import eval_mode
from prectrain.step.drift import check_placed
from prectrain.trainer import Trainer, engine_of

__all__ = ["export"]


def export(trainer: Trainer, batch: Any, folder: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Write model.safetensors and model.pt2 into `folder`, and return their paths.

    The program takes what the model's forward takes for `batch`, at any batch size, and returns fp32. Token ids
    and masks may have any length that the model allows.
    """
    engine = engine_of(trainer)
    check_placed(engine, trainer.device)
    if engine.strategy.shards:
        raise PrectrainError("A sharded model cannot be exported. Save a checkpoint, and export from one process.")
    weights, program = Path(folder, "model.safetensors"), Path(folder, "model.pt2")
    with eval_mode(engine):
        exported = _trace(trainer, batch)
    # Cloned, because safetensors refuses tensors that share memory, as tied weights do.
    state = {key: value for key, value in trainer.model.state_dict().items() if isinstance(value, Tensor)}
    tensors = {key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    with atomic_write(weights) as file:
        file.write(save(tensors, metadata={"format": "pt", "precision": trainer.policy.name}))
    with atomic_write(program) as file:
        torch.export.save(exported, file)
    return weights, program


class _UnderPolicy(nn.Module):
    def __init__(self, trainer: Trainer, positional: int, keywords: Collection[str]) -> None:
        super().__init__()
        self.model, self.scope = trainer.model, engine_of(trainer).scope
        # torch.export cannot bind its shape guards to inputs that arrive in *args or **kwargs, so name them.
        names = [*(f"args_{index}" for index in range(positional)), *keywords]
        self.forward = partial(self._call)
        self.forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        with self.scope.forward(checked=True):
            output = self.model(*args, **kwargs)
        return _plain(map_tensors(widen, output))


def _plain(value: Any) -> Any:
    """Only built-in containers: a process that loads the program may not know the user's classes."""
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items() if isinstance(part, Tensor | Mapping | tuple | list)}
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def _model_arguments(trainer: Trainer, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Run the batch once, which also makes any repair, and see what `forward` passes to the model."""
    calls, forward = [], trainer.model.forward

    def recording(*args: Any, **kwargs: Any) -> Any:
        calls.append((args, kwargs))
        return forward(*args, **kwargs)

    engine_of(trainer).runner.check_next()
    moved = trainer.to_device(batch)
    with patched([(trainer.model, "forward", recording)]), trainer.autocast():
        trainer.forward(moved)
    return calls[0] if calls else ((moved[0] if isinstance(moved, tuple | list) else moved,), {})


def _trace(trainer: Trainer, batch: Any) -> torch.export.ExportedProgram:
    size = count_examples(batch)
    shapes = torch.export.ShapesCollection()

    def example(tensor: Tensor) -> Tensor:
        if size not in tensor.shape[:1]:
            return tensor
        tensor = torch.cat([tensor, tensor]) if size == 1 else tensor.clone()  # a size of 1 is traced as fixed
        are_tokens = tensor.ndim == 2 and not tensor.is_floating_point()
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC} | ({1: torch.export.Dim.AUTO} if are_tokens else {})
        return tensor

    args, kwargs = map_tensors(example, _model_arguments(trainer, batch))
    try:
        module = _UnderPolicy(trainer, len(args), kwargs)
        traced = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
        return traced.run_decompositions({})  # turns autocast blocks into explicit casts
    except PrectrainError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        advice = "\nRemove control flow that depends on tensor values." * ("data-dependent" in cause)
        raise PrectrainError(
            f"torch.export cannot trace {type(trainer.model).__name__} with a dynamic batch size: {cause}{advice}"
        ) from error
