import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prectrain.optim.formats import Bf16Moments, Noise, Residual, Stochastic

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
sizes = st.floats(2.0**-10, 2.0**15, width=32)
values = st.lists(
    st.one_of(sizes, sizes.map(lambda x: -x), st.sampled_from([0.0, 1 + 2.0**-8])), min_size=1, max_size=6
)
halves = st.sampled_from([torch.bfloat16, torch.float16])


@seeded
@given(values, halves)
def test_a_residual_rounds_to_nearest_and_loses_at_most_the_last_bit(numbers, dtype):
    value = torch.tensor(numbers)
    weight, residual = torch.empty_like(value, dtype=dtype), torch.empty_like(value, dtype=torch.int16)
    Residual().encode(value, weight, residual)
    joined = Residual().decode(weight, residual)
    assert torch.equal(weight, value.to(dtype)) and torch.equal(weight, joined.to(dtype))
    assert (joined.view(torch.int32) - value.view(torch.int32)).abs().max() <= 1


@seeded
@given(st.one_of(sizes, st.just(3e-8)), st.sampled_from([1, -1]), halves, st.integers(0, 65535))
def test_stochastic_rounding_picks_a_neighbour_without_bias(size, sign, dtype, offset):
    value = torch.full((65536,), size * sign)
    weight = torch.empty_like(value, dtype=dtype)
    Stochastic().encode(value.clone(), weight, None, Noise(offset, 0))
    unit = max(size * torch.finfo(dtype).eps, 2.0**-24 * (dtype == torch.float16))
    assert len(weight.unique()) <= 2 and (weight.double() - value).abs().max() <= unit
    assert weight.double().mean().item() == pytest.approx(value[0].item(), abs=unit / 500)


def test_a_dithered_moment_decays():
    moment = (torch.rand(100) + 1).bfloat16()
    start = moment.float()
    for step in range(2000):
        Bf16Moments().encode({"v": moment.float() * 0.999}, {"v": moment}, Noise.of(0, step))
    torch.testing.assert_close(moment.float(), start * 0.999**2000, rtol=0.1, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.0, -0.0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("residual", [-5, 0])
def test_a_stale_residual_neither_hides_a_non_finite_weight_nor_spoils_a_zero(dtype, value, residual):
    joined = Residual().decode(torch.tensor([value, 1], dtype=dtype), torch.tensor([residual, 1], dtype=torch.int16))
    torch.testing.assert_close(joined, torch.tensor([value, 1 + 2.0**-23]), rtol=0, atol=0, equal_nan=True)
