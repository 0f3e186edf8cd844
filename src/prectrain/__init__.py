"""A PyTorch training loop in which precision is one word."""

from prectrain.analysis.diagnosis import diagnose
from prectrain.analysis.tuning import tune
from prectrain.errors import PrectrainError
from prectrain.hooks import Callback
from prectrain.precision.policy import PrecisionPolicy
from prectrain.trainer import Trainer

__all__ = ["Callback", "PrecisionPolicy", "PrectrainError", "Trainer", "diagnose", "tune"]
