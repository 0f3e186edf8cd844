"""The savings on two ranks, whose batches differ in size. Only rank 1 ever runs out of memory."""

from functools import cache

import torch
from rank_jobs import SGD, cases, checks_of, run_checks
from toys import assert_same, trainer_for

from prectrain.models import GPT, next_token_loss


@cache
def run(rank, strategy, memory, rows=None, where="forward"):
    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def check(_, args):
        if rows and rank == 1 and len(args[0]) > rows:
            args[0].register_hook(fail) if args[0].requires_grad and where == "backward" else fail(None)

    torch.manual_seed(0)
    model = GPT(16, 2, 2, 160, 1000)
    model.blocks[1].norm.register_forward_pre_hook(check)
    torch.manual_seed(rank)
    tokens = [torch.randint(1000, (size, 161)) for size in (2, 2, 3 + rank, 1 + 3 * rank)]
    batches = [(each[:, :-1], each[:, 1:]) for each in tokens]
    trainer = trainer_for(model, "fp32", next_token_loss, SGD, strategy=strategy, memory=memory, rank_data="split")
    trainer.fit(batches)
    return trainer.plan.savings, trainer.weights() | {"loss": torch.tensor(trainer.evaluate(batches)["loss"])}


@cases(("ddp", "backward"), ("fsdp", "forward"), ("fsdp", "backward"))
def check_a_rank_that_runs_out_takes_the_others_with_it(strategy, where, world, folder):
    (savings, found), (_, expected) = run(world.rank, strategy, "auto", 2, where), run(world.rank, strategy, "off")
    assert savings.micro_batches == 2
    assert_same(found, expected, rtol=1e-4, atol=1e-5)


@cases(("fsdp", "min"), ("ddp", "3MB"), ("fsdp", "3MB"))
def check_the_savings_leave_the_step_the_same(strategy, memory, world, folder):
    (savings, found), (_, expected) = (run(world.rank, strategy, each) for each in (memory, "off"))
    assert savings.chunked_loss and (savings.recomputed or memory != "min")
    assert world.gather(savings) == [savings] * 2
    assert_same(found, expected, rtol=1e-4, atol=1e-5)


CHECKS = checks_of(globals())

if __name__ == "__main__":
    run_checks(CHECKS)
