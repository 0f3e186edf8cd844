"""Run by test_memory_ranks.py on two ranks. Only rank 1 is short of memory."""

from functools import partial

import torch
from toys import assert_same, trainer_for

from prectrain.models import GPT, next_token_loss
from prectrain.parallel.world import join_job

SGD = partial(torch.optim.SGD, lr=0.1)
RANK = join_job("cpu").rank


def run(strategy, memory, rows=None):
    torch.manual_seed(0)
    model = GPT(16, 2, 2, 80, 1000)

    def check(_, args):
        if rows and RANK == 1 and len(args[0]) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.norm.register_forward_pre_hook(check)
    torch.manual_seed(RANK)
    tokens = [torch.randint(1000, (size, 81)) for size in (2, 2, 3 + RANK, 1 + 3 * RANK)]
    batches = [(each[:, :-1], each[:, 1:]) for each in tokens]
    trainer = trainer_for(model, "fp32", next_token_loss, SGD, strategy=strategy, memory=memory, rank_data="split")
    trainer.fit(batches)
    return trainer.plan.savings, trainer.weights(), torch.tensor(trainer.evaluate(batches)["loss"])


for strategy in ("ddp", "fsdp"):
    _, weights, loss = run(strategy, "off")
    for memory, rows in (("auto", 2), ("min", None), ("2MB", None)):
        savings, own_weights, own_loss = run(strategy, memory, rows)
        assert savings.micro_batches == 2 if rows else savings.chunked_loss, (strategy, memory, savings)
        assert_same(own_weights | {"loss": own_loss}, weights | {"loss": loss}, rtol=1e-4, atol=1e-5)
        print(f"{strategy} {memory}: {savings}", flush=True)
