"""Two real gloo ranks on loopback. One launch serves every check, as starting it is most of the cost."""

import pytest
import torch
import two_ranks
from toys import POLICIES, assert_same, classes, relative_error, run_python

STRATEGIES = two_ranks.STRATEGIES
pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    alone = two_ranks.resumable("bf16-pure", "auto", 0)
    alone.fit(classes())
    alone.save(folder / "alone.pt")
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = run_python("-m", "torch.distributed.run", *launch, two_ranks.__file__, folder)
    assert (folder / "rank-1.pt").exists(), process.stderr[-6000:]
    return folder, process, [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_match_one_process_on_the_same_global_batch(job, strategy, policy):
    (history, moved), (other_history, other_moved) = (rank["global batch", strategy, policy] for rank in job[2])
    expected_history, expected = two_ranks.global_batch(policy, "auto", 8)
    tolerance = 1e-5 if policy == "fp32" else 0.02
    assert history == other_history == [pytest.approx(row, rel=tolerance) for row in expected_history]
    assert history[-1]["val/sum"] == expected_history[-1]["val/sum"]
    assert_same(moved, other_moved)
    assert all(relative_error(moved[key], expected[key]) < tolerance for key in expected)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_resuming_is_exact_and_the_checkpoint_loads_in_one_process(job, strategy, policy):
    for rank in job[2]:
        assert_same(*rank["resume", strategy, policy])
    alone = two_ranks.resumable(policy, "auto", 5)
    alone.load(job[0] / strategy / policy / "last.pt")
    saved = job[2][0]["resume", strategy, policy][0]
    assert_same(two_ranks.weights(alone), {key: saved[key] for key in alone.model.state_dict()})
    assert alone.fit(classes(), epochs=3)[-1]["step"] == 10


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_processs_checkpoint_loads_on_two_ranks(job, strategy):
    loaded, history = job[2][1]["from one rank", strategy]
    assert_same(loaded, torch.load(job[0] / "alone.pt")["model"])
    assert history[-1]["train/loss"] < history[0]["train/loss"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_take_a_step_again_that_overflowed_on_one(job, strategy):
    for rank in job[2]:
        (moved, skipped), (exact, _) = rank["overflow", strategy]
        assert skipped == 0 and relative_error(moved, exact) < 0.01


@pytest.mark.parametrize("policy", ["fp32", "fp16-amp", "fp16-pure"])
def test_code_between_backward_and_step_sees_the_mean_over_the_ranks(job, policy):
    exact = two_ranks.clipped_by_hand("fp32", 8)
    assert all(relative_error(rank["clipped", policy], exact) < (1e-4 if policy == "fp32" else 0.01) for rank in job[2])


@pytest.mark.parametrize("policy", ["fp32", "fp16-amp", "fp16-pure"])
def test_a_rank_may_leave_out_its_backward_pass(job, policy):
    first, second = (rank["idle", policy] for rank in job[2])
    assert torch.equal(first, second) and relative_error(first, two_ranks.backward_on_one_rank("fp32", 0)) < 0.01


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gradients_are_exchanged_once_a_step(job, strategy):
    every_batch, accumulated = job[2][0]["exchanges", strategy]
    assert every_batch == 4 * accumulated > 0


def test_fsdp_really_shards(job):
    assert job[2][0]["held", "fsdp"] < 0.65 * job[2][0]["held", "ddp"]


def test_each_example_counts_once_however_the_data_is_given(job):
    def total(batches):
        return float(sum(y.sum() + len(y) for _, y in batches))

    sevens, whole = total(classes([5] * 7)), total(classes([35]))
    assert job[2][0]["examples"] == {
        "list": (35, sevens),
        "generator": (35, sevens),
        "split by the user": (35, total(classes([5] * 3, seed=0) + classes([5] * 4, seed=1))),
        "one batch": (35, whole),
        "DistributedSampler": (35, whole),
    }


def test_a_failing_rank_ends_the_job(job):
    assert job[1].returncode != 0 and "rank 1 fails on purpose" in job[1].stderr


def test_a_gradient_edited_through_data_on_one_rank_is_averaged_again(job):
    for start, end in (rank["edited"] for rank in job[2]):
        assert_same(end, start)  # one rank's gradient cancels the other's
