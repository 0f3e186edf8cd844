"""Ids and labels out of range, which a real accelerator answers by aborting the process."""

import pytest
import torch
from torch import nn
from toys import assert_same, classes, mlp, trainer_for

from prectrain import PrectrainError

UNSEEN = pytest.mark.xfail(torch.__version__ < "2.12", reason="this Dynamo keeps F.embedding from function modes")


@pytest.mark.parametrize("compile", [False, pytest.param({"backend": "aot_eager", "fullgraph": True}, marks=UNSEEN)])
@pytest.mark.parametrize(("bad", "advice"), [(10, "Raise num_embeddings"), (-7, "integer overflow")])
def test_a_later_bad_id_is_explained_on_the_cpu(bad, advice, compile):
    torch.compiler.reset()
    batches = [(x.abs().long()[:, :2], y) for x, y in classes()]
    model = nn.Sequential(nn.Embedding(10, 3), nn.Flatten(), mlp())
    trainer = trainer_for(model, compile=compile)
    trainer.fit(batches)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    spoilt = batches[0][0].index_fill(0, torch.tensor(2), bad), batches[0][1]
    for run in (trainer.fit, lambda data: trainer.predict(batches + data)):
        with pytest.raises(PrectrainError, match=rf"(?s)ids out of the range 0 to 9 \({bad}, .*{advice}"):
            run([spoilt])
    assert_same(model, before)
