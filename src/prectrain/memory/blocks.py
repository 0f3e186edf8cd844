"""Finding a model's blocks, and running them again in the backward pass in place of keeping their activations."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from prectrain.base.memory import is_out_of_memory
from prectrain.base.modules import Patch, dotted, forward_of
from prectrain.base.randomness import random_state, set_random_state
from prectrain.base.tensors import tensors_in
from prectrain.base.torch_internals import all_children, own_tensors, tree_flatten, tree_unflatten, version_of

Forward = Callable[..., object]

_LARGE_BUFFER = 2**16  # elements. BatchNorm writes its statistics without raising their version, but those are small
_SAMPLE, _TOLERANCE = 1024, 0.01  # for comparing a block's two outputs, which a GPU may round differently


class Block(NamedTuple):
    """A module, or if there is a `span`, that slice of a Sequential."""

    module: nn.Module
    span: tuple[int, int] | None = None


@dataclass
class Survey:
    """What a trial found of its savings.

    Attributes:
        chunked: whether a loss was computed in chunks.
        repeated, unrepeatable: the blocks that ran again with the same result, and those that did not.
    """

    chunked: bool = False
    repeated: set[str] = field(default_factory=set)
    unrepeatable: set[str] = field(default_factory=set)


# Finding them.


def find_blocks(roots: Mapping[str, nn.Module], head_widths: Collection[int]) -> dict[str, Block]:
    """Return the blocks by name, in the order in which the model defines them. None has a head in it."""
    found: dict[Block, str] = {}
    for prefix, root in roots.items():
        heads = {each for each in root.modules() if isinstance(each, nn.Linear) and each.out_features in head_widths}
        for name, block in _blocks_in(prefix, root, _size(root), heads):
            found.setdefault(block, name)
    return {name: block for block, name in found.items()}


def _blocks_in(name: str, parent: nn.Module, total: int, heads: set[nn.Linear]) -> Iterator[tuple[str, Block]]:
    if isinstance(parent, torch.jit.ScriptModule):
        return
    children = list(all_children(parent))
    kinds = Counter((type(child).__name__, _size(child)) for _, child in children)
    spans = dict(_spans(parent, heads)) if forward_of(parent) is nn.Sequential.forward else {}
    for index, (key, child) in enumerate(children):
        if index in spans:
            yield f"{name}[{index}:{spans[index]}]", Block(parent, (index, spans[index]))
        if not _is_composite(child) or getattr(child, "gradient_checkpointing", None) is True:
            continue
        is_repeated = kinds[type(child).__name__, _size(child)] > 1
        if forward_of(child) is nn.Module.forward or isinstance(child, torch.jit.ScriptModule):
            is_block = False
        elif is_repeated and isinstance(parent, nn.ModuleList | nn.Sequential):
            is_block = True  # even with a list of experts in it
        else:
            is_whole = not any(each in heads or _is_stack(each) for each in child.modules())
            is_block = is_whole and not _is_trunk(child, parent, total)
        if is_block:
            yield dotted(name, key), Block(child)
        else:
            yield from _blocks_in(dotted(name, key), child, total, heads)


def _is_composite(module: nn.Module) -> bool:
    return any(key != "parametrizations" for key, _ in all_children(module))


def _is_stack(module: nn.Module) -> bool:
    """Whether this is a list of blocks, or a long list of layers."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    kinds = Counter(type(child) for child in module if child is not None and _is_composite(child))
    return max(kinds.values(), default=0) > 1 or (isinstance(module, nn.Sequential) and len(_spans(module)) > 2)


def _is_trunk(module: nn.Module, parent: nn.Module, total: int) -> bool:
    """Whether a module is most of the model, so that running it again would hold as much as keeping it."""
    return not isinstance(parent, nn.ModuleList) and 2 * _size(module) > total


def _spans(sequential: nn.Module, heads: Collection[nn.Module] = ()) -> list[tuple[int, int]]:
    """Cut a Sequential's plain layers into about the square root of their number, which holds the least.

    Each slice starts at a layer with a weight matrix, since an activation may overwrite its input.
    """
    plain = [layer is not None and not _is_composite(layer) and layer not in heads for layer in _layers(sequential)]
    starts = [
        index
        for index, layer in enumerate(_layers(sequential))
        if plain[index] and any(nn.parameter.is_lazy(param) or param.ndim > 1 for param in layer.parameters())
    ]
    spans = []
    for start, stop in pairwise([*starts[:: max(math.isqrt(len(starts)), 1)], len(plain)]):
        stop = next((index for index in range(start, stop) if not plain[index]), stop)
        if stop - start > 1:
            spans.append((start, stop))
    return spans


def _layers(sequential: nn.Module) -> list[nn.Module]:
    return list(cast(nn.Sequential, sequential))


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters() if not nn.parameter.is_lazy(param))


# Running them.


def block_patches(
    blocks: Mapping[str, Block],
    recomputed: Collection[str],
    compiled: Callable[[str, Forward], Forward] | None = None,
    survey: Survey | None = None,
) -> list[Patch]:
    """Return what makes the blocks named in `recomputed` run again, and if asked, has each block `compiled`.

    `forward` is replaced rather than the module's call, so that its hooks, such as FSDP's, run once.
    """
    patches: list[Patch] = []
    slices: dict[nn.Module, dict[tuple[int, int], Forward]] = {}
    for name, (module, span) in blocks.items():
        if name not in recomputed and compiled is None:
            continue
        layers = [module] if span is None else _layers(module)[slice(*span)]
        forward: Forward = module.forward if span is None else partial(_in_turn, layers)
        if compiled is not None:
            forward = compiled(name, forward)
        if name in recomputed:
            modules = list(dict.fromkeys(each for layer in layers for each in layer.modules()))
            forward = partial(_checkpointed, name, modules, forward, survey)
        if span is None:
            patches.append((module, "forward", forward))
        else:
            slices.setdefault(module, {})[span] = forward
    for sequential, forwards in slices.items():
        steps: list[Forward] = [*_layers(sequential)]
        for (start, stop), forward in sorted(forwards.items(), reverse=True):
            steps[start:stop] = [forward]
        patches.append((sequential, "forward", partial(_in_turn, steps)))
    return patches


def _in_turn(steps: Sequence[Forward], input: object) -> object:
    for step in steps:
        input = step(input)
    return input


def _checkpointed(
    name: str, modules: list[nn.Module], forward: Forward, survey: Survey | None, /, *args: object, **kwargs: object
) -> object:
    """Call `forward` under torch's checkpointing. In a `survey`, check that its second run equals the first."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    leaves, structure = tree_flatten((args, kwargs))  # a list among them may grow before the second run
    first, before, sample = [(args, kwargs)], _ModuleState(modules), list[Tensor]()

    def run(*leaves: object) -> object:
        args, kwargs = first.pop() if (is_first := bool(first)) else tree_unflatten(leaves, structure)
        with nullcontext() if is_first else before.restored(), _blaming(name, None if is_first else survey):
            output = forward(*args, **kwargs)
        if survey is not None and is_first:
            sample.extend(_sample(output))
        elif survey is not None:
            (survey.repeated if _agree(sample, _sample(output)) else survey.unrepeatable).add(name)
        return output

    versions = [version_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    with nullcontext() if survey is None else set_checkpoint_early_stop(False):
        output = checkpoint(run, *leaves, use_reentrant=False)
    if survey is not None and versions != [version_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]:
        survey.unrepeatable.add(name)  # it overwrites its input
    before.share_unchanged()
    return output


@contextmanager
def _blaming(name: str, survey: Survey | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if survey is not None and not is_out_of_memory(error):
            survey.unrepeatable.add(name)
        raise


def _sample(output: object) -> list[Tensor]:
    with torch.no_grad():
        tensors = [tensor for tensor in tensors_in(output) if type(tensor) is Tensor and tensor.requires_grad]
        dense = (tensor.flatten() for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested)
        return [flat[:: len(flat) // _SAMPLE | 1].abs().float().nan_to_num(0, 0, 0) for flat in dense]


def _agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    if [each.shape for each in first] != [each.shape for each in second]:
        return False
    return all(one.dist(other) <= _TOLERANCE * one.norm() for one, other in zip(first, second, strict=True))


class _ModuleState:
    """The attributes, buffers and random state from which a block started. torch restores only its own generators."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._random = random_state()
        self._attributes = {module: _with_own_lists(vars(module)) for module in modules}
        self._buffers = {
            (module, key): (buffer, version_of(buffer), buffer.detach().clone())
            for module in modules
            for key, buffer in own_tensors(module)[1].items()
            if buffer is not None and not nn.parameter.is_lazy(buffer) and not buffer.requires_grad
        }

    def share_unchanged(self) -> None:
        """Drop the copies of large buffers that the block has only read, such as masks or quantized weights."""
        for place, (buffer, version, _) in list(self._buffers.items()):
            if buffer.numel() > _LARGE_BUFFER and version_of(buffer) == version:
                del self._buffers[place]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run the block from that state, and keep nothing of what it writes, such as BatchNorm's statistics."""
        random, now = random_state(), {module: dict(vars(module)) for module in self._attributes}
        try:
            set_random_state(self._random)
            for module, attributes in self._attributes.items():
                _set_attributes(module, _with_own_lists(attributes) | {"_buffers": dict(own_tensors(module)[1])})
            for (module, key), (_, _, saved) in self._buffers.items():
                own_tensors(module)[1][key] = saved.clone()
            yield
        finally:
            set_random_state(random)
            for module, attributes in now.items():
                _set_attributes(module, attributes)


def _with_own_lists(attributes: Mapping[str, object]) -> dict[str, object]:
    return {key: list(value) if type(value) is list else value for key, value in attributes.items()}


def _set_attributes(module: nn.Module, attributes: Mapping[str, object]) -> None:
    vars(module).clear()
    vars(module).update(attributes)
