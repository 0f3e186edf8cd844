"""Ready-made callbacks."""

from prectrain.callbacks.best_weights import BestWeights
from prectrain.callbacks.checkpoint import Checkpoint
from prectrain.callbacks.early_stopping import EarlyStopping
from prectrain.callbacks.ema import EMA
from prectrain.callbacks.jsonl import JsonLines
from prectrain.callbacks.progress import Progress
from prectrain.callbacks.tensorboard import TensorBoard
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
