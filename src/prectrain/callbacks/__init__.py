"""Ready-made callbacks."""

from prectrain.callbacks.checkpoint import Checkpoint
from prectrain.callbacks.ema import EMA
from prectrain.callbacks.logger import JsonLines, TensorBoard
from prectrain.callbacks.monitor import BestWeights, EarlyStopping
from prectrain.callbacks.progress import Progress
from prectrain.callbacks.trackers import MLflow, WeightsAndBiases

__all__ = [
    "EMA",
    "BestWeights",
    "Checkpoint",
    "EarlyStopping",
    "JsonLines",
    "MLflow",
    "Progress",
    "TensorBoard",
    "WeightsAndBiases",
]
