import math
from functools import partial

import pytest
from torch import manual_seed, optim
from toys import assert_same, classes, mlp, trainer_for

from prectrain import Callback, PrectrainError
from prectrain.optim import warm_up


def make(*callbacks, **options):
    manual_seed(0)
    scheduler = partial(warm_up, **options)
    return trainer_for(mlp(), optimizer=partial(optim.SGD, lr=0.5), scheduler=scheduler, callbacks=callbacks)


class Rates(Callback):
    def __init__(self):
        self.used = []

    def on_before_step(self, trainer):
        self.used.append(trainer.optimizers["model"].param_groups[0]["lr"] / 0.5)


@pytest.mark.parametrize(
    ("steps", "then", "after"),
    [
        (4, "constant", lambda n: 1),
        (4, "linear", lambda n: 1 - n / 8),
        (1 / 3, "cosine", lambda n: (1 + math.cos(math.pi * n / 8)) / 2),
        (4, partial(optim.lr_scheduler.StepLR, step_size=3, gamma=0.5), lambda n: 0.5 ** (n // 3)),
    ],
)
def test_the_rate_rises_and_then_follows_the_schedule(steps, then, after):
    make(rates := Rates(), steps=steps, then=then).fit(classes(), epochs=3)
    assert rates.used == pytest.approx([0.25, 0.5, 0.75, 1, *map(after, range(8))])


@pytest.mark.parametrize("stop", [2, 6])
def test_a_warm_up_resumes(stop, tmp_path):
    class Stop(Callback):
        def on_step_end(self, trainer, logs):
            trainer.should_stop = trainer.global_step == stop

    whole, stopped, resumed = (make(*each, steps=4, then="cosine") for each in ((), [Stop()], ()))
    whole.fit(classes(), epochs=3)
    stopped.fit(classes(), epochs=3)
    stopped.save(tmp_path / "a.pt")
    resumed.fit(classes(), epochs=3, resume=tmp_path / "a.pt")
    assert_same(resumed.model, whole.model)


def test_only_a_warm_up_that_depends_on_the_length_needs_it():
    assert make(steps=2).fit(iter(classes()))[-1]["lr"] == 0.5
    with pytest.raises(PrectrainError, match="length of this run is not known"):
        make(steps=0.1).fit(iter(classes()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "whole number"),
        ({"steps": 2.5}, "whole number"),
        ({"then": "cosin"}, "Did you mean 'cosine'"),
        ({"steps": 2, "then": optim.lr_scheduler.ReduceLROnPlateau}, "cannot follow a warm-up"),
    ],
)
def test_bad_warm_ups_are_refused(options, message):
    with pytest.raises(PrectrainError, match=message):
        make(**options)
