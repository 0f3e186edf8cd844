"""The doctor's check of the collectives on two ranks: as it is, and with sums that arrive wrong on one of them."""

import os

import torch.distributed as dist

from prectrain.doctor import checks, workload

workload._WIDTH, workload._BLOCKS, workload._STEPS = 16, 1, 3
result = checks.run_check("collectives", workload.CPU)
assert result.verdict == "agrees", result

all_reduce = dist.ProcessGroup.allreduce


def spoilt(group, tensors, *options):
    if tensors[0].numel() > 100 and os.environ["RANK"] == "1":
        tensors[0].neg_()
    return all_reduce(group, tensors, *options)


dist.ProcessGroup.allreduce = spoilt
result = checks.run_check("collectives", workload.CPU)
assert result.verdict == "DIFFERS", result
print("holds")
