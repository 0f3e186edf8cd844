"""Names for values whose type is the user's choice or a library's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Batch = Any  # what the user's data yields: tensors in any containers, or an object of another library
Keys = str | int | Sequence[str | int] | None  # of the parts of a batch
Output = Any  # what a model returns
Loss = Any  # a tensor, or a tuple or dict of terms
LossFn = Callable[..., Loss]
StepMethod = Callable[[Batch], Any]  # `train_step`, `eval_step` or `forward`
Options = Mapping[str, Any]  # keyword arguments for another library
StateDict = dict[str, Any]  # a checkpoint, or one object's part of it
