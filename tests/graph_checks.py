"""Training with and without graphs, for the tests of graphs."""

import logging
import random
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from toys import assert_same, classes, mlp, precise_state

from prectrain import Callback, Trainer
from prectrain.trainer import engine_of

DEVICES = [
    pytest.param("sim", marks=pytest.mark.apart("simulated_device")),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
EPOCH = (16,) * 8
SGD = partial(torch.optim.SGD, lr=0.1)


def make(device, graph, model=mlp, kind=Trainer, policy="fp32", optimizer=SGD, callbacks=list, **options):
    torch.manual_seed(0)
    random.seed(0)
    options.setdefault("loss_fn", F.cross_entropy)
    return kind(
        model(),
        optimizer=optimizer,
        precision=policy,
        device=device,
        callbacks=callbacks(),
        cuda_graph=graph,
        **options,
    )


def replays(trainer):
    return engine_of(trainer).runner.replays


@contextmanager
def notices():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage()) if "CUDA graph" in record.msg % record.args else 0
    logging.getLogger("prectrain").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("prectrain").removeHandler(handler)


def as_eager(device, graph=True, batches=None, val=None, epochs=2, exact=True, **options):
    """Train with and without graphs, compare weights and history, and return the first with its notices."""
    batches = batches or classes(EPOCH)
    eager = make(device, False, **options)
    expected = eager.fit(batches, val, epochs)
    graphed = make(device, graph, **options)
    with notices() as said:
        history = graphed.fit(batches, val, epochs)
    tolerance = {} if exact and device == "sim" else {"rtol": 2e-2, "atol": 2e-3}
    assert_same(precise_state(graphed), precise_state(eager), **tolerance)
    assert history == [pytest.approx(row, rel=tolerance.get("rtol", 0), abs=1e-9) for row in expected]
    return graphed, said


class At(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, trainer, logs):
        if trainer.global_step == self.step:
            self.act(trainer)
