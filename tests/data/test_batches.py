import pytest
import torch
from torch.utils.data import TensorDataset

from prectrain.base.errors import PrectrainError
from prectrain.data.batches import Batches


def order(batches):
    return torch.cat(list(batches)).tolist()


def shuffled(seed=None):
    return Batches(lambda indices: indices, 50, 8, shuffle=True, seed=seed)


def test_each_pass_holds_every_example_once_in_a_new_order():
    batches = shuffled(0)
    first, second = order(batches), order(batches)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert len(batches) == len(list(batches)) == 7


def test_only_the_seed_and_the_epoch_decide_the_order():
    batches = shuffled(3)
    passes = [order(batches) for _ in range(3)]
    torch.rand(7)
    before = torch.get_rng_state()
    again = shuffled(3)
    again.set_epoch(2)
    assert order(again) == passes[2]
    assert torch.equal(torch.get_rng_state(), before)
    assert order(shuffled(4)) not in passes


def test_the_default_seed_is_torchs():
    torch.manual_seed(11)
    assert order(shuffled()) == order(shuffled(11))


def test_a_dataset_is_batched_like_a_dataloader():
    dataset = TensorDataset(torch.randn(10, 3), torch.arange(10))
    expected = list(torch.utils.data.DataLoader(dataset, 4))
    torch.testing.assert_close(list(Batches.of_dataset(dataset, 4, shuffle=False)), expected)


@pytest.mark.parametrize("size", [0, -1, 2.5, "big", None])
def test_an_impossible_batch_size_is_refused(size):
    with pytest.raises(PrectrainError, match="batch_size"):
        Batches(lambda indices: indices, 5, size)
