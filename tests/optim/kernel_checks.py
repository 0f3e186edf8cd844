"""The fused update, run as a script: on a GPU if there is one, and otherwise in Triton's interpreter."""

import logging
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

from torch import nn, optim  # noqa: E402
from toys import classes, relative_error  # noqa: E402

from prectrain import PrecisionPolicy, Trainer  # noqa: E402
from prectrain.optim import fused, kernel, scale  # noqa: E402
from prectrain.step import engine  # noqa: E402
from prectrain.trainer import engine_of  # noqa: E402

OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, weight_decay=0.5, betas=(0.8, 0.99)),
    "Adam": partial(optim.Adam, weight_decay=0.5, maximize=True, eps=1e-2),
    "amsgrad": partial(optim.Adam, amsgrad=True, betas=(0.0, 0.5)),
    "SGD": partial(optim.SGD, weight_decay=0.5),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    "dampened": partial(optim.SGD, momentum=0.9, dampening=0.5),
}
PURE = PrecisionPolicy("bf16-pure", audit="off")
# So that the interpreter, too, decides on the "device" whether to skip.
engine.step_state = scale.DeviceStepState


class Launches:
    def __init__(self):
        self.count, self.real = 0, kernel.update

    def __getitem__(self, grid):
        self.count += 1
        return self.real[grid]


launches = kernel.update = Launches()


def weights_of_all_kinds(dtype, few):
    """Odd sizes, whole blocks, a scalar, an empty weight, channels-last, a tie, and some without a gradient."""
    torch.manual_seed(0)
    shapes = {"blocks": kernel.BLOCK + 7}
    if not few:  # the interpreter takes its time over each
        shapes |= {"unaligned": kernel.BLOCK, "scalar": (), "empty": 0, "image": (4, 3, 3, 3)}
        shapes |= {"sometimes": 9, "unused": 5}
    model = nn.ParameterDict({key: (1 + torch.rand(shape)).to(dtype).float() for key, shape in shapes.items()})
    if not few:
        model["image"].data = model["image"].data.contiguous(memory_format=torch.channels_last)
        model["tied"] = model["blocks"]
    return model


def against_float64(policy, mode, name, accumulate=1, few=True):
    dtype = torch.bfloat16 if policy.startswith("bf16") else torch.float16
    model, exact = weights_of_all_kinds(dtype, few), weights_of_all_kinds(dtype, few).double()
    start = {key: value.detach().clone() for key, value in exact.items()}
    # The compensated modes get updates far below a unit in the last place.
    optimizer = partial(OPTIMIZERS[name], lr=1e-4 if mode in ("kahan", "master") else 0.3)
    scheduler = partial(optim.lr_scheduler.ExponentialLR, gamma=0.7)
    options = {"scheduler": scheduler, "clip_norm": 5.0, "accumulate": accumulate}
    trainer = Trainer(model, None, optimizer, PrecisionPolicy(policy, update=mode), DEVICE, **options)
    assert "fused Triton kernel" in str(trainer.plan), trainer.plan
    if (weight := model.get("unaligned")) is not None:
        weight.data = torch.cat([weight.data[:1], weight.data])[1:]
    reference = optimizer(exact.parameters())
    schedule, before = scheduler(reference), launches.count
    for step in range(4):
        overflows = step in (0, 2) and dtype == torch.float16
        used = [key for key in model if key not in ("unused", "tied") and (key != "sometimes" or step % 2)]
        reference.zero_grad()
        for _ in range(accumulate):
            slopes = {key: (torch.randn(model[key].shape) / 4 + 0.1).to(dtype).clamp(-0.9, 0.9) for key in used}
            loss = sum((model[key].float() * slopes[key].to(DEVICE)).sum() for key in used)
            trainer.backward(loss * (1e38 if overflows else 1))
            moved = trainer.step()
            (sum((exact[key] * slopes[key]).sum() for key in used) / accumulate).backward()
        assert bool(moved) != overflows
        if not overflows:
            nn.utils.clip_grad_norm_(exact.parameters(), 5.0)
            reference.step()
            schedule.step()
    assert launches.count - before >= 4 - (name == "dampened")
    limit = {"master": 2e-3, "kahan": 1e-2, "stochastic": 0.1, "nearest": 0.1}[mode]
    for key, value in trainer.weights().items():
        if key in ("unused", "empty"):
            assert torch.equal(value.cpu().double(), start[key])
        else:
            error = relative_error(value.cpu() - start[key], exact[key] - start[key])
            assert error < limit * (1 if value.numel() > 99 else 5), (policy, mode, name, key, error)


def every_optimizer_and_mode():
    against_float64("bf16-pure", "kahan", "AdamW", few=False)
    against_float64("bf16-pure", "master", "Adam", accumulate=2)
    against_float64("bf16-pure", "stochastic", "SGD")
    against_float64("bf16-pure", "nearest", "dampened")
    against_float64("fp16-pure", "master", "amsgrad")
    against_float64("fp16-pure", "kahan", "nesterov", accumulate=2)
    against_float64("fp16-pure", "stochastic", "AdamW")
    against_float64("fp16-pure", "nearest", "Adam")
    against_float64("fp16-amp", "master", "AdamW")


def stochastic_rounding_has_no_bias():
    for policy in ("bf16-pure", "fp16-pure"):
        model = nn.ParameterList([torch.ones(2 * kernel.BLOCK)])
        chosen = PrecisionPolicy(policy, update="stochastic")
        trainer = Trainer(model, None, partial(optim.SGD, lr=1e-3), chosen, DEVICE)
        for _ in range(5):
            trainer.backward(model[0].float().sum() * -0.5)
            trainer.step()
        assert abs((model[0].double().mean().item() - 1) / 2.5e-3 - 1) < 0.05


def edited_weights_stay_edited():
    for mode in ("kahan", "master"):
        model = nn.Sequential(nn.Linear(6, 3, bias=False))
        chosen = PrecisionPolicy("bf16-pure", update=mode, audit="off")
        trainer = Trainer(model, nn.CrossEntropyLoss(), partial(optim.Adam, lr=1e-6), chosen, DEVICE)
        trainer.fit(classes([8]))
        model[0].weight.data.zero_()
        trainer.fit(classes([8]))
        assert model[0].weight.abs().max() < 1e-4
        model[0].weight.data.fill_(torch.nan)
        trainer.backward(model[0].weight.float().sum())
        trainer.step()
        assert model[0].weight.isnan().all()


def make(with_kernel=True):
    torch.manual_seed(0)
    with patch.object(fused, "_is_installed", lambda: with_kernel):
        model = nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3))
        return Trainer(model, nn.CrossEntropyLoss(), partial(optim.AdamW, lr=1e-2), PURE, DEVICE)


def flat(trainer):
    return torch.cat([value.flatten() for value in trainer.weights().values()])


def checkpoints_move_between_the_paths():
    start, whole, batches = flat(make()), make(), classes([16] * 2)
    before = launches.count
    whole.fit(batches, epochs=2)
    assert launches.count - before == 2 * 4  # a step: one for the bf16 weights, and one for BatchNorm's
    with tempfile.TemporaryDirectory() as folder:
        for first, second in ((True, True), (True, False), (False, True)):
            trainer = make(first)
            assert ("in chunks" in str(trainer.plan)) != first
            trainer.fit(batches)
            trainer.save(Path(folder, "a.pt"))
            trainer = make(second)
            trainer.fit(batches, epochs=2, resume=Path(folder, "a.pt"))
            assert relative_error(flat(trainer) - start, flat(whole) - start) <= (0 if first and second else 0.03)
        whole.load(Path(folder, "a.pt"))  # into a Trainer whose kernel knows the old state's addresses
        whole.fit(batches, epochs=2)
        assert torch.equal(flat(whole), flat(trainer))


def a_bad_kernel_is_replaced():
    class Broken:
        def __getitem__(self, grid):
            raise RuntimeError("no C compiler")

    class Idle:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: None

    expected = make(with_kernel=False)
    expected.fit(classes())
    for broken, says in ((Broken(), "no C compiler"), (Idle(), "differs from the chunked update")):
        with (
            patch.object(kernel, "update", broken),
            patch.dict(fused._verdicts, clear=True),
            patch.object(logging.getLogger("prectrain"), "warning") as warning,
        ):
            trainer = make()
            trainer.fit(classes())
        assert "in chunks" in str(trainer.plan) and torch.equal(flat(trainer), flat(expected))
        assert [says in call.args[1] for call in warning.call_args_list] == [True]


def a_masked_step_changes_nothing():
    trainer = make()
    trainer.fit(classes([8]))
    (update,) = engine_of(trainer).updates.values()
    held = [*update.params, *update.weights.extra.values()]
    held += [value for state in update.optimizer.state.values() for value in state.values()]
    before = [tensor.clone() for tensor in held]
    trainer.backward(sum(param.float().sum() for param in update.params) * torch.nan)
    trainer.step()
    assert all(map(torch.equal, held, before))


CHECKS = [
    every_optimizer_and_mode,
    stochastic_rounding_has_no_bias,
    edited_weights_stay_edited,
    checkpoints_move_between_the_paths,
    a_bad_kernel_is_replaced,
    a_masked_step_changes_nothing,
]

if __name__ == "__main__":
    for check in CHECKS:
        if check.__name__ in sys.argv or len(sys.argv) == 1:
            check()
            print(check.__name__, "holds")
