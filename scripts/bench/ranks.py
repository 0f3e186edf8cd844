"""Two ranks, beside hand-written DDP and FSDP2. The row starts this file under torchrun."""

import contextlib
import io
import logging
import os
import subprocess
import sys
from functools import partial

import torch
import torch.distributed as dist
from contestants import ADAM
from timing import now, race
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from prectrain import Trainer
from prectrain.models import GPT, next_token_loss

SIZES = {"cpu": ((256, 4, 4, 128, 256), (4, 128)), "cuda": ((768, 12, 12, 1024, 50304), (4, 1024))}
STEPS, ROUNDS = 4, 31


def ranks(device, _):
    device = device if torch.cuda.device_count() > 1 else "cpu"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, *torchrun, *loopback, __file__, device], env=os.environ | variables, check=True)


def by_hand(model, strategy, device):
    if strategy == "ddp":
        model = DistributedDataParallel(model.to(device))
    else:
        for unit in [*model.to(device).blocks, model]:
            fully_shard(unit)
    optimizer = ADAM(model.parameters())

    def run(batches):
        for x, y in batches:
            optimizer.zero_grad()
            next_token_loss(model(x.to(device)), y.to(device)).backward()
            optimizer.step()

    return run


def prectrain(model, strategy, device):
    return Trainer(model, next_token_loss, ADAM, "fp32", device, strategy=strategy, rank_data="split").fit


def step_time(run, batches):
    dist.barrier()
    start = now()
    run(batches)
    return (now() - start) / len(batches)


def main(device):
    logging.getLogger("prectrain").setLevel(logging.ERROR)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    sizes, shape = SIZES[device]
    torch.manual_seed(dist.get_rank())
    batches = [tuple(torch.randint(sizes[-1], (2, *shape))) for _ in range(STEPS)]
    for strategy, name in (("ddp", "DDP"), ("fsdp", "FSDP2")):
        entries = {}
        for title, way in {f"{name} by hand": by_hand, f"prectrain, strategy={strategy}": prectrain}.items():
            torch.manual_seed(0)
            entries[title] = partial(step_time, way(GPT(*sizes), strategy, device), batches)
            entries[title]()
        with contextlib.redirect_stdout(io.StringIO()) if dist.get_rank() else contextlib.nullcontext():
            work = f"{sizes[1]} layers of width {sizes[0]}, {shape[0]} x {shape[1]} tokens a rank"
            race(f"Two ranks on {device}, fp32, a GPT with {work}", entries, ROUNDS)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
