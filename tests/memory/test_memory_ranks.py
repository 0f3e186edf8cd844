"""Two gloo ranks on loopback."""

import memory_ranks
import pytest
from rank_jobs import assert_passed, free_port, start_and_wait

pytestmark = pytest.mark.xdist_group("memory ranks")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [([memory_ranks.__file__, folder], job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in (0, 1)]
    return folder, 2, start_and_wait(ranks)


@pytest.mark.parametrize("name", memory_ranks.CHECKS)
def test_on_two_ranks(job, name):
    assert_passed(name, *job)
