"""A PyTorch training loop in which precision is one word."""

from prectrain.analysis.diagnosis import diagnose
from prectrain.analysis.tuning import tune
from prectrain.base.errors import PrectrainError
from prectrain.precision.policy import PrecisionPolicy
from prectrain.run.callback import Callback
from prectrain.trainer import Trainer

__all__ = ["Callback", "PrecisionPolicy", "PrectrainError", "Trainer", "diagnose", "tune"]
