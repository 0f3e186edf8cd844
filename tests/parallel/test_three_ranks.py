"""Three gloo ranks, in two torchrun nodes on loopback."""

import pytest
import three_ranks
import torch
from rank_jobs import assert_passed, free_port, start_and_wait
from toys import assert_same

pytestmark = pytest.mark.xdist_group("three ranks")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [["--node-rank=0", "--nproc-per-node=2"], ["--node-rank=1", "--nproc-per-node=1"]]
    return (folder, 3, start_and_wait([([*torchrun, *node, three_ranks.__file__, folder], {}) for node in nodes], 900))


@pytest.mark.parametrize("name", three_ranks.CHECKS)
def test_on_three_ranks(job, name):
    assert_passed(name, *job)


def test_shards_load_in_one_process_as_the_gathered_file_does(job):
    folder, ends = job[0] / "saving_by_name", []
    for name in ("one.pt", "many"):
        trainer = three_ranks.with_empty_shards("bf16-pure", "auto")
        trainer.load(folder / name)
        saved = torch.load(folder / "one.pt")["model"]  # a frozen shard is saved as it is stored, in bf16
        assert_same({key: value.to(saved[key].dtype) for key, value in trainer.weights().items()}, saved)
        trainer.fit(three_ranks.DATA)
        ends.append(three_ranks.everything(trainer))
    assert_same(*ends)
