"""Other people's models, unmodified, under every policy."""

import functools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import POLICIES, Net

from prectrain import Trainer


def classifier(name, **options):
    import torchvision

    model = torchvision.models.get_model(name, num_classes=4, **options)
    return model, F.cross_entropy, (torch.randn(8, 3, 32, 32), torch.arange(8) % 4)


def vision_transformer():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(16, 4, 1, 2, 32, 64, num_classes=4)
    return model, F.cross_entropy, (torch.randn(8, 3, 16, 16), torch.arange(8) % 4)


def detector():
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
    from torchvision.models.detection.rpn import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.BatchNorm2d(8), nn.ReLU())
    backbone.out_channels = 8
    model = FasterRCNN(
        backbone,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=TwoMLPHead(72, 32),
        box_predictor=FastRCNNPredictor(32, 2),
    )
    target = {"boxes": torch.tensor([[8.0, 8.0, 40.0, 40.0]]), "labels": torch.tensor([1])}
    return model, None, {"images": list(torch.rand(2, 3, 64, 64)), "targets": [target] * 2}


def lstm():
    model = Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(4, 32, batch_first=True), head=nn.Linear(32, 4))
    return model, F.cross_entropy, (torch.randn(8, 5, 4) * 3, torch.arange(8) % 4)


def transformer():
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    inputs = {"src": torch.randn(2, 5, 16), "tgt": torch.randn(2, 4, 16), "src_key_padding_mask": padding}
    inputs["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(4)
    return nn.Transformer(16, 2, 1, 1, 32, batch_first=True), F.mse_loss, (inputs, torch.randn(2, 4, 16))


def language_model(kind, attention):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=64, bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    ids, mask = torch.randint(50, (2, 8)), (torch.arange(8) >= torch.tensor([[0], [3]])).long()
    return model, None, {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


MODELS = {
    "shufflenet": partial(classifier, "shufflenet_v2_x0_5"),
    "mobilenet": partial(classifier, "mobilenet_v3_small", width_mult=0.35),
    "vit": vision_transformer,
    "faster-rcnn": detector,
    "lstm": lstm,
    "transformer": transformer,
    "gpt2": partial(language_model, "gpt2", "eager"),
    "llama": partial(language_model, "llama", "sdpa"),
}


@functools.cache
def losses(name, policy):
    """The loss at the start, and after eight updates."""
    torch.manual_seed(0)
    model, loss, batch = MODELS[name]()
    trainer = Trainer(model, loss, partial(torch.optim.Adam, lr=4e-3), policy, "cpu")
    trainer.fit([batch], epochs=9)
    assert trainer.predict([batch]) and not trainer.findings and not trainer.skipped_steps
    return trainer.history[0]["train/loss"], trainer.history[-1]["train/loss"]


@pytest.mark.parametrize("policy", POLICIES[1:])
@pytest.mark.parametrize("name", MODELS)
def test_it_learns_as_in_fp32(name, policy):
    (start, end), (fp32_start, fp32_end) = losses(name, policy), losses(name, "fp32")
    assert start == pytest.approx(fp32_start, rel=0.1)
    assert fp32_end < 0.9 * fp32_start and start - end > 0.6 * (fp32_start - fp32_end)
