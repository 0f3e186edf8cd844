"""Writing a model, under its Trainer's policy, for use without prectrain."""

import copy
import inspect
import os
import re
import tempfile
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.export import ExportedProgram

from prectrain.base.errors import PrectrainError, one_of
from prectrain.base.extras import import_extra
from prectrain.base.files import move_aside
from prectrain.base.modules import patched
from prectrain.base.tensors import (
    count_examples,
    in_builtin_containers,
    map_tensors,
    named_tensors,
    tensors_in,
    upcast_half,
)
from prectrain.precision.policy import PrecisionPolicy
from prectrain.trainer import Trainer, engine_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["export"]

FILES = {  # by format
    "safetensors": "model.safetensors",
    "pt2": "model.pt2",
    "onnx": "onnx",  # a folder, since weights past 2 GB lie in a file beside model.onnx
    "pretrained": "pretrained",
    "adapter": "pretrained",
    "merged": "merged",
}
TRACED = ("pt2", "onnx")  # the formats that need a batch
_SPELLINGS = {"torch.export": "pt2", "torch_export": "pt2"}
_written: WeakKeyDictionary[Trainer, set[Path]] = WeakKeyDictionary()


def export(
    trainer: Trainer,
    batch: object,
    folder: str | os.PathLike[str],
    formats: str | Iterable[str] = ("safetensors", "pt2"),
    tokenizer: "PreTrainedTokenizerBase | None" = None,
) -> tuple[Path, ...]:
    """Write the model into `folder` in each of `formats`, and return the paths in that order.

    A Trainer replaces its own earlier export, and moves any other aside. If one format fails, none is written.

    Args:
        batch: an example to trace pt2 and onnx with. None of its values is stored. The program takes what the
            model's forward takes for it, at any batch size, and returns fp32. Token ids and masks may have any
            length that the model allows.
        formats: safetensors, pt2 (torch.export), onnx, pretrained (a Hugging Face model), and for a peft model
            adapter or merged.
        tokenizer: saved into the folder of each format that has one.
    """
    chosen = checked_formats(formats, trainer.model)
    if "onnx" in chosen and not runs_in_onnx(trainer.policy):
        raise PrectrainError(
            f"ONNX Runtime lacks the bf16 and fp8 kernels for {trainer.policy!r}. Load the checkpoint into a "
            "Trainer with an fp32 or fp16 policy, and export that one."
        )
    if engine_of(trainer).strategy.shards:
        raise PrectrainError("A sharded model cannot be exported. Save a checkpoint, and export from one process.")
    folder = Path(folder).expanduser()
    paths = tuple(folder / FILES[name] for name in chosen)
    folder.mkdir(parents=True, exist_ok=True)
    # In evaluation mode throughout, since a schedule-free optimizer trains other weights than it evaluates.
    with engine_of(trainer).evaluating(), tempfile.TemporaryDirectory(".partial", ".export.", folder) as scratch:
        _write(trainer, batch, Path(scratch), chosen, tokenizer)
        _publish(Path(scratch), list(dict.fromkeys(paths)), _written.setdefault(trainer, set()))
    return paths


def checked_formats(formats: str | Iterable[str], model: nn.Module) -> list[str]:
    """Return `formats` by their names in `FILES`, if `model` can be written in each."""
    words = list(formats) if isinstance(formats, Iterable) and not isinstance(formats, str) else [formats]
    chosen = [one_of("export format", _SPELLINGS.get(str(word), word), FILES) for word in words]
    needs = {"pretrained": "save_pretrained", "adapter": "peft_config", "merged": "peft_config"}
    possible = [name for name in FILES if name not in needs or hasattr(model, needs[name])]
    if not chosen or not set(chosen) <= set(possible):
        raise PrectrainError(
            f"{type(model).__name__} cannot be exported as {chosen}. Choose from {', '.join(possible)}."
        )
    return chosen


def runs_in_onnx(policy: PrecisionPolicy) -> bool:
    return all(name.startswith(("fp32", "fp16")) for name in (policy.name, *policy.layers.values()))


def _write(
    trainer: Trainer, batch: object, folder: Path, formats: Collection[str], tokenizer: "PreTrainedTokenizerBase | None"
) -> None:
    if any(name in TRACED for name in formats):
        program = _trace(trainer, batch)
    for name in formats:
        path = folder / FILES[name]
        if name == "safetensors":
            path.write_bytes(save(_weights(trainer.model), {"format": "pt", "precision": trainer.policy.name}))
        elif name == "pt2":
            torch.export.save(program, path)
        elif name == "onnx":
            _write_onnx(program, path)
        else:
            model: Any = _merged(trainer.model) if name == "merged" else trainer.model
            model.save_pretrained(path)
        if tokenizer is not None and path.is_dir():
            tokenizer.save_pretrained(path)


def _publish(scratch: Path, paths: list[Path], own: set[Path]) -> None:
    """Move the finished files from `scratch` to `paths`. `own` are those that this Trainer wrote before."""
    move_aside([path for path in paths if path.absolute() not in own], f"{scratch.parent} held an earlier export")
    for path in paths:
        if path.is_dir():
            path.rename(scratch / f"{path.name}.old")
        (scratch / path.name).replace(path)
        own.add(path.absolute())


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Copies, because safetensors refuses tensors that share memory, as tied weights do."""
    state = {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}
    return {key: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, value in state.items()}


def _merged(model: Any) -> nn.Module:
    """Return a new base model with a peft model's adapter added in. It is fp32: bf16 would round small updates away."""
    base, config = model.get_base_model(), copy.deepcopy(model.active_peft_config)
    if config.is_prompt_learning or not hasattr(base, "save_pretrained"):
        raise PrectrainError("Only an adapter that changes a Hugging Face model's weights can be merged into it.")
    config.init_lora_weights = False  # some ways to initialise, such as PiSSA, rewrite the base's weights
    with torch.device("meta"):
        empty = type(base)(copy.deepcopy(base.config))
        adapted = import_extra("peft", "text").get_peft_model(empty, config, model.active_adapter)
    state = model.state_dict()
    # Each name gets its own copy, or an adapter on the head would also be added to the embedding that is tied to it.
    adapted.load_state_dict(
        {key: upcast_half(state[key].to("cpu", copy=True)) for key in adapted.state_dict()}, assign=True
    )
    adapted.get_base_model().config.tie_word_embeddings = False
    merged = adapted.merge_and_unload()
    head = merged.get_output_embeddings()
    if head is not None and getattr(base.config, "tie_word_embeddings", False):
        merged.config.tie_word_embeddings = head.weight.equal(merged.get_input_embeddings().weight)
        merged.tie_weights()
    if base.can_generate():
        merged.generation_config = copy.deepcopy(base.generation_config)
    return merged


def _write_onnx(program: ExportedProgram, folder: Path) -> None:
    import_extra("onnxscript", "onnx")
    layout = program.call_spec.out_spec
    outputs = named_tensors(layout.unflatten([torch.empty(0)] * layout.num_leaves), "")
    names = ["_".join(re.findall(r"\w+", name)) for name, _ in outputs]
    names = [name if name[:1].isalpha() else f"output_{name}".strip("_") for name in names]
    try:
        converted = torch.onnx.export(program, output_names=names, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise PrectrainError(f"The model cannot be written as ONNX: {cause}\nExport it as pt2 instead.") from error
    assert converted is not None
    folder.mkdir()
    converted.save(folder / "model.onnx")


class _UnderPolicy(nn.Module):
    def __init__(self, trainer: Trainer, positional: int, keywords: Collection[str]) -> None:
        super().__init__()
        self.model, self.context = trainer.model, engine_of(trainer).context
        # torch.export cannot bind its shape guards to inputs that arrive in *args or **kwargs, so name them.
        names = [*(f"args_{index}" for index in range(positional)), *keywords]
        self.forward = partial(self._call)
        self.forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )

    def _call(self, *args: object, **kwargs: object) -> object:
        with self.context.forward(checked=True):
            output = self.model(*args, **kwargs)
        output = in_builtin_containers(map_tensors(upcast_half, output))
        if isinstance(output, dict):  # without a key-value cache, for example, which is an object of its own class
            return {key: part for key, part in output.items() if tensors_in(part)}
        return output


def _model_arguments(trainer: Trainer, batch: object) -> tuple[tuple[object, ...], dict[str, object]]:
    """Run the batch once, which also makes any repair, and see what `forward` passes to the model."""
    calls, forward = [], trainer.model.forward

    def recording(*args: object, **kwargs: object) -> object:
        calls.append((args, kwargs))
        return forward(*args, **kwargs)

    with patched([(trainer.model, "forward", recording)]):
        trainer.predict([batch])
    if calls:
        return calls[0]
    moved = trainer.to_device(batch)
    return (moved[0] if isinstance(moved, tuple | list) else moved,), {}


def _trace(trainer: Trainer, batch: object) -> ExportedProgram:
    if batch is None:
        raise PrectrainError("pt2 and onnx are traced on an example, but the batch is None. Pass one.")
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
        program = traced.run_decompositions({})  # turns autocast blocks into explicit casts
    except PrectrainError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        advice = "\nRemove control flow that depends on tensor values." * ("data-dependent" in cause)
        raise PrectrainError(
            f"torch.export cannot trace {type(trainer.model).__name__} with a dynamic batch size: {cause}{advice}"
        ) from error
    # A saved program holds its example, whose shapes compilers need, and the paths and lines of the user's source.
    program.example_inputs = map_tensors(torch.zeros_like, (args, kwargs))
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program
