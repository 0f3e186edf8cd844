"""Two ranks whose fast paths do not fare alike."""

import os
from types import SimpleNamespace

import graph_checks
import simulated_device
import torch
from toys import classes, mlp, trainer_for

from prectrain.passes import compiler
from prectrain.trainer import engine_of

torch.distributed.init_process_group("gloo")
torch.distributed.group.WORLD._register_backend(
    torch.device("sim"),
    torch.distributed.ProcessGroup.BackendType.GLOO,
    torch.distributed.group.WORLD._get_backend(torch.device("cpu")),
)
all_reduce = torch.distributed.ProcessGroup.allreduce


def all_reduce_simulated(group, tensors, *options):
    all_reduce(group, [simulated_device.unwrap(each) for each in tensors], *options).wait()
    (future := torch.futures.Future()).set_result(tensors)
    return SimpleNamespace(get_future=lambda: future, wait=lambda: True)


torch.distributed.ProcessGroup.allreduce = all_reduce_simulated
rank = int(os.environ["RANK"])
os.environ["LOCAL_RANK"] = "0"  # there is one such device

# They do not replay the same steps.
batches = classes((16,) * 16 if rank else (16, 16, 16, 16, 16, 16, 8, 4) * 2, seed=rank)
trainer, said = graph_checks.as_eager("sim", batches=batches, accumulate=2, epochs=1, rank_data="split")
assert graph_checks.replays(trainer) >= 4 and not said
with graph_checks.notices() as said:
    graph_checks.make("sim", "auto")
assert rank or "all-reduce" in said[0]

# A trial gathers sharded weights, and the compiler has to follow it.
trainer_for(mlp(), "bf16-pure", compile={"backend": "eager"}, strategy="fsdp").fit(classes((16,) * 6))

# Only one of them can compile.
compiler.compiled = lambda call, *_: (lambda *_: 1 / 0) if rank else call
trainer = trainer_for(mlp(), compile="auto")
trainer.fit(classes())
assert engine_of(trainer).runner.compiler is None and trainer.global_step
print("holds", flush=True)
engine_of(trainer).world.exchange(())  # so that neither rank leaves while the other still needs it
os._exit(0)  # with the simulated device and a patched process group, the interpreter's shutdown can abort
