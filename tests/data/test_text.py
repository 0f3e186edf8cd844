import pytest

from prectrain.base.errors import PrectrainError
from prectrain.data import byte_text


def test_targets_are_the_next_bytes_and_the_end_is_held_out(tmp_path):
    (tmp_path / "text").write_bytes(bytes(range(250)))
    data = byte_text(tmp_path / "text", batch_size=100, context=8)
    [(train, train_targets)], [(val, val_targets)] = data["train"], data["val"]
    assert (train_targets == train + 1).all() and (val_targets == val + 1).all()
    assert sorted(train.flatten().tolist()) == list(range(224))
    assert val.flatten().tolist() == list(range(225, 249))


def test_the_default_text_is_long_and_readable():
    data = byte_text(batch_size=10**6)
    [(inputs, _)] = data["train"]
    assert inputs.numel() > 200_000
    assert b"object" in bytes(inputs.flatten().tolist())


def test_a_short_or_absent_file_is_refused(tmp_path):
    with pytest.raises(PrectrainError, match=r"Could not read .*text"):
        byte_text(tmp_path / "text")
    (tmp_path / "text").write_text("too short")
    with pytest.raises(PrectrainError, match="has 9 bytes"):
        byte_text(tmp_path / "text")
