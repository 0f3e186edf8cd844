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


def test_a_large_chunk_is_split_as_small_ones_are_even_at_ties():
    wide = torch.randn(2**16)
    wide.view(torch.int32)[::997].bitwise_and_(-65536).bitwise_or_(0x8000)
    narrow, (residual, expected) = wide.bfloat16(), torch.empty(2, len(wide), dtype=torch.int16)
    rounding.split(wide, narrow, residual)
    for parts in zip(*(each.split(1000) for each in (wide, narrow, expected)), strict=True):
        rounding.split(*parts)
    assert torch.equal(residual, expected) and (residual.min(), residual.max()) == (-32768, 32767)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.0, -0.0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("residual", [-5, 0])
def test_a_stale_residual_neither_hides_a_non_finite_weight_nor_spoils_a_zero(dtype, value, residual):
    joined = rounding.join(torch.tensor([value, 1], dtype=dtype), torch.tensor([residual, 1], dtype=torch.int16))
    torch.testing.assert_close(joined, torch.tensor([value, 1 + 2.0**-23]), rtol=0, atol=0, equal_nan=True)
