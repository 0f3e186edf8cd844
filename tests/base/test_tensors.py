import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from prectrain.base.tensors import checksum, count_examples, map_tensors, named_tensors

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


BUILDERS = [
    Pair,
    Frozen,
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    lambda a, b: deque([a, b]),
    lambda a, b: SimpleNamespace(a=a, b=b),
    lambda a, b: defaultdict(list, a=a, b=b),
    *(lambda a, b, kind=kind: kind({"a": a, 2: b}) for kind in (dict, OrderedDict, UserDict, MappingProxyType)),
]
leaves = st.one_of(st.integers(0, 9), st.none(), st.text("ab", max_size=2))
trees = st.recursive(leaves, lambda inner: st.tuples(st.sampled_from(BUILDERS), inner, inner), max_leaves=8)


def build(tree, shift=0):
    if isinstance(tree, tuple):
        return tree[0](build(tree[1], shift), build(tree[2], shift))
    return torch.tensor(tree + shift) if isinstance(tree, int) else tree


@settings(derandomize=True, deadline=None, database=None)
@given(trees)
def test_mapping_keeps_every_container_and_leaves_the_original_alone(tree):
    batch = build(tree)
    assert repr(map_tensors(lambda tensor: tensor + 1, batch)) == repr(build(tree, shift=1))
    assert repr(batch) == repr(build(tree))
    assert map_tensors(lambda tensor: tensor, batch) is batch
    for path, tensor in named_tensors(batch):
        assert eval(path) is tensor


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    moved = map_tensors(lambda tensor: tensor.to("meta"), packed)
    assert moved.data.is_meta and moved.sorted_indices.is_meta and moved.batch_sizes.is_cpu


@pytest.mark.parametrize(
    "batch",
    [
        ({"x": torch.ones(5, 2)}, torch.ones(5)),
        (pack_sequence([torch.ones(3)] * 5), torch.ones(5)),
        ([torch.ones(3, 8, 8)] * 5, [{"boxes": torch.ones(1, 4)}] * 5),
        ([torch.ones(5, 2), torch.ones(5, 2)], torch.ones(5)),
        (["text"] * 5, None),
    ],
)
def test_counting_examples(batch):
    assert count_examples(batch) == 5


@pytest.mark.parametrize("change", [torch.neg, lambda x: 2 * x, torch.zeros_like, lambda x: x.roll(1)])
def test_a_checksum_sees_a_change_to_all_values(change):
    values = torch.arange(1.0, 1025) if change is not torch.zeros_like else torch.ones(1024)
    assert checksum(change(values)) != checksum(values) == checksum(values.clone())
