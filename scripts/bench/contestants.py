"""Each way of training, as a function from (model, loss, precision, device) to a function over batches."""

import logging
import warnings
from functools import partial

import torch

from prectrain import Trainer

ADAM = partial(torch.optim.Adam, lr=1e-3)
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def by_hand(model, loss_fn, precision, device, compile=False, optimizer=ADAM):
    dtype, pure = HALF.get(precision[:4]), precision.endswith("pure")
    model.to(device, dtype if pure else None)
    built, forward = optimizer(model.parameters()), torch.compile(model) if compile else model
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16-amp")

    def plain(batches):
        for x, y in batches:
            built.zero_grad()
            loss_fn(forward(x.to(device, dtype if pure and x.is_floating_point() else None)), y.to(device)).backward()
            built.step()

    def amp(batches):
        for x, y in batches:
            built.zero_grad()
            with torch.autocast(device, dtype):
                loss = loss_fn(forward(x.to(device, non_blocking=True)), y.to(device, non_blocking=True))
            scaler.scale(loss).backward()
            scaler.step(built)
            scaler.update()

    return amp if precision.endswith("amp") else plain


def prectrain(model, loss_fn, precision, device, compile=False, optimizer=ADAM):
    return Trainer(model, loss_fn, optimizer(model.parameters()), precision, device, compile=compile).fit


def lightning(model, loss_fn, precision, device, optimizer=ADAM, before_step=lambda: None):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    built = []

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            return loss_fn(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            built.append(built[0] if built else optimizer(self.parameters()))
            return built[0]

        def on_before_optimizer_step(self, optimizer):
            before_step()

    module = Module()
    module.model = model
    name = precision.replace("fp32", "32-true").replace("fp", "").replace("amp", "mixed").replace("pure", "true")
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    options = {"accelerator": device, "devices": 1, "precision": name, "max_epochs": 1, **quiet}
    return lambda batches: lightning.Trainer(**options).fit(module, batches)


def accelerate(model, loss_fn, precision, device):
    from accelerate import Accelerator, state

    state.AcceleratorState._reset_state(True)  # it is a singleton, which would keep the first precision
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision="no" if precision == "fp32" else precision[:4])
    model, built = accelerator.prepare(model, ADAM(model.parameters()))

    def run(batches):
        for x, y in batches:
            built.zero_grad()
            accelerator.backward(loss_fn(model(x.to(device)), y.to(device)))
            built.step()

    return run


def ignite(model, loss_fn, precision, device):
    from ignite.engine import create_supervised_trainer

    assert precision == "fp32", "Ignite's own AMP is for CUDA"
    engine = create_supervised_trainer(model.to(device), ADAM(model.parameters()), loss_fn, device)
    return lambda batches: engine.run(batches, max_epochs=1)
