import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import POLICIES

from prectrain import PrecisionPolicy, PrectrainError

SPELLINGS = {"bf16-mixed": "bf16-amp", "16-mixed": "fp16-amp", "bf16-true": "bf16-pure", "32-true": "fp32"}
SPELLINGS |= {"16-true": "fp16-pure", "32": "fp32"} | {name: name for name in POLICIES}
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@seeded
@given(st.sampled_from(list(SPELLINGS)), st.randoms())
def test_any_case_of_a_known_spelling(spelling, random):
    typed = "".join(random.choice([letter, letter.upper()]) for letter in spelling)
    assert PrecisionPolicy(typed).name == SPELLINGS[spelling]


@seeded
@given(st.text())
def test_any_text_gives_a_policy_or_an_explanation(text):
    try:
        assert PrecisionPolicy(text).name in POLICIES
    except PrectrainError as error:
        assert "-amp" in str(error)


@seeded
@given(st.sampled_from(POLICIES), st.dictionaries(st.text("ab.*0", min_size=1), st.sampled_from(POLICIES)))
def test_a_policy_is_a_value(name, layers):
    policy = PrecisionPolicy(name, layers=layers, fp32_ops=["softmax"])
    twins = [PrecisionPolicy(**policy.to_dict()), copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))]
    assert {policy, *twins, eval(repr(policy))} == {policy}
    with pytest.raises(TypeError):
        policy.layers["x"] = "fp32"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "bf16"}, "bf16-amp.*bf16-pure"),
        ({"name": "bf16-pur"}, "Did you mean 'bf16-pure'"),
        ({"update": "kahn"}, "Did you mean 'kahan'"),
        ({"layers": {"head": "fp16"}}, "head.*ambiguous"),
        ({"layers": ["head"]}, "must map"),
        ({"fp32_ops": ["sofmax"]}, "Did you mean 'softmax'"),
    ],
)
def test_bad_values_are_explained(arguments, message):
    with pytest.raises(PrectrainError, match=message):
        PrecisionPolicy(**arguments)


def test_other_ways_to_name_layers_and_functions():
    policy = PrecisionPolicy(layers={"a": {0: "32"}, nn.Linear: "bf16-mixed"}, fp32_ops=[torch.fft.rfft, "F.gelu"])
    assert dict(policy.layers) == {"a.0": "fp32", "Linear": "bf16-amp"}
    assert policy.fp32_ops == ("rfft", "gelu")
