"""The recipes' models, losses and metrics. All are ordinary PyTorch, and none mentions a dtype."""

from prectrain.models.classifiers import CNN, MLP, LeNet5
from prectrain.models.gpt import GPT, next_token_loss
from prectrain.models.metrics import accuracy
from prectrain.models.multitask import MultitaskLoss
from prectrain.models.pretrained import image_classifier, lora_language_model, text_classifier

__all__ = [
    "CNN",
    "GPT",
    "MLP",
    "LeNet5",
    "MultitaskLoss",
    "accuracy",
    "image_classifier",
    "lora_language_model",
    "next_token_loss",
    "text_classifier",
]
