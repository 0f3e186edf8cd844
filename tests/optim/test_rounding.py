import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prectrain.optim import rounding

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
sizes = st.floats(2.0**-10, 2.0**15, width=32)
values = st.lists(
    st.one_of(sizes, sizes.map(lambda x: -x), st.sampled_from([0.0, 1 + 2.0**-8])), min_size=1, max_size=6
)
halves = st.sampled_from([torch.bfloat16, torch.float16])


@seeded
@given(values, halves)
def test_split_rounds_to_nearest_and_loses_at_most_the_last_bit(numbers, dtype):
    wide = torch.tensor(numbers)
    narrow, residual = torch.empty_like(wide, dtype=dtype), torch.empty_like(wide, dtype=torch.int16)
    rounding.split(wide, narrow, residual)
    joined = rounding.join(narrow, residual)
    assert torch.equal(narrow, wide.to(dtype)) and torch.equal(narrow, joined.to(dtype))
    assert (joined.view(torch.int32) - wide.view(torch.int32)).abs().max() <= 1


@seeded
@given(st.one_of(sizes, st.just(3e-8)), st.sampled_from([1, -1]), halves, st.integers(0, 65535))
def test_stochastic_rounding_picks_a_neighbour_without_bias(size, sign, dtype, offset):
    wide = torch.full((65536,), size * sign)
    narrow = torch.empty_like(wide, dtype=dtype)
    rounding.round_stochastic(wide.clone(), narrow, offset)
    unit = max(size * torch.finfo(dtype).eps, 2.0**-24 * (dtype == torch.float16))
    assert len(narrow.unique()) <= 2 and (narrow.double() - wide).abs().max() <= unit
    assert narrow.double().mean().item() == pytest.approx(wide[0].item(), abs=unit / 500)


def test_a_dithered_moment_decays():
    moment = (torch.rand(100) + 1).bfloat16()
    start = moment.float()
    for step in range(2000):
        rounding.round_dithered(moment.float() * 0.999, moment, step)
    torch.testing.assert_close(moment.float(), start * 0.999**2000, rtol=0.1, atol=0)
