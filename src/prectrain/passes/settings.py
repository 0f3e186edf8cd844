"""The Trainer's arguments that shape its Engine, refused before the model is touched if they are wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from prectrain.base.errors import one_of, require, whole_number
from prectrain.base.types import Keys, LossFn, Options
from prectrain.parallel.split import checked_rank_data
from prectrain.precision.policy import PrecisionPolicy, as_policy
from prectrain.precision.savings import checked_memory


@dataclass(frozen=True)
class Settings:
    """See `Trainer` for their meaning."""

    model: nn.Module
    loss_fn: LossFn | None
    frozen: Mapping[str, nn.Module]
    policy: PrecisionPolicy
    optimizer: Any = None
    scheduler: Any = None
    scheduler_interval: str = "step"
    accumulate: int = 1
    clip_norm: float | None = None
    compile: bool | str | Options = False
    cuda_graph: bool | str = False
    strategy: str = "auto"
    rank_data: Any = "auto"
    inputs: Keys = None
    targets: Keys = None
    param_groups: Mapping[str, Options] | None = None
    memory: str = "auto"

    def __post_init__(self) -> None:
        loss_fn, clip = self.loss_fn, self.clip_norm
        require(isinstance(self.model, nn.Module), "model", self.model, "an nn.Module")
        is_loss = loss_fn is None or (callable(loss_fn) and not isinstance(loss_fn, type))
        require(is_loss, "loss_fn", loss_fn, "a function or a module, such as nn.CrossEntropyLoss()")
        require(clip is None or (isinstance(clip, int | float) and clip > 0), "clip_norm", clip, "above 0, or None")
        is_compile = isinstance(self.compile, bool | Mapping) or self.compile == "auto"
        require(is_compile, "compile", self.compile, "true, false, 'auto' or options for torch.compile")
        is_choice = isinstance(self.cuda_graph, bool) or self.cuda_graph == "auto"
        require(is_choice, "cuda_graph", self.cuda_graph, "true, false or 'auto'")
        require(isinstance(self.frozen or {}, Mapping), "frozen", self.frozen, "a dict by name")
        for name, module in (self.frozen or {}).items():
            require(isinstance(module, nn.Module), f"frozen[{name!r}]", module, "an nn.Module")
        cleaned = {
            "frozen": dict(self.frozen or {}),
            "policy": as_policy(self.policy),
            "accumulate": whole_number("accumulate", self.accumulate),
            "strategy": one_of("strategy", self.strategy, ("auto", "ddp", "fsdp")),
            "memory": checked_memory(self.memory),
            "rank_data": checked_rank_data(self.rank_data),
        }
        for key, value in cleaned.items():
            object.__setattr__(self, key, value)
