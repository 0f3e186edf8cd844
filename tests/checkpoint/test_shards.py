"""Reading a sharded checkpoint in one process. tests/three_ranks.py has the checks that write them."""

import pickle
import shutil
import zlib

import pytest
import torch
from toys import ROOT, assert_same, classes, mlp, precise_state, trainer_for

from prectrain import PrectrainError
from prectrain.callbacks import EMA

# Two fsdp ranks saved it after `fresh(0).fit(classes([4] * 8))`. Never rewrite it.
FIXTURE = ROOT / "tests" / "fixtures" / "format-2-sharded"


def fresh(seed, **options):
    torch.manual_seed(seed)
    return trainer_for(mlp(), callbacks=[EMA(0.9, warmup=False)], **options)


@pytest.fixture
def shards(tmp_path):
    """Those of a copy."""
    return next(shutil.copytree(FIXTURE, tmp_path / "copy").glob("*.shards-*"))


def test_the_sharded_format_still_opens_and_resumes():
    loaded, whole = fresh(5, accumulate=2), fresh(0, accumulate=2)
    loaded.load(FIXTURE)
    for trainer in (loaded, whole):
        trainer.fit(classes([4] * 8), epochs=2)
    assert_same(precise_state(loaded), precise_state(whole), rtol=0, atol=1e-5)
    assert_same(loaded.callbacks[0].weights, whole.callbacks[0].weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "__1_0.distcp"])
@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_damage_is_refused_before_anything_changes(shards, name, damage):
    contents = bytearray((shards / name).read_bytes())
    contents[len(contents) // 2] ^= damage == "flipped"
    (shards / name).write_bytes(contents[: -1 if damage == "truncated" else None])
    if damage == "missing":
        (shards / name).unlink()
    trainer = fresh(5)
    with pytest.raises(PrectrainError, match="truncated or damaged"):
        trainer.load(shards.parent)
    assert_same(trainer.model, fresh(5).model)


def test_a_file_without_its_shards_says_so(shards):
    shutil.rmtree(shards)
    with pytest.raises(PrectrainError, match="Copy the two together"):
        fresh(5).load(shards.parent / "checkpoint.pt")


def test_the_index_of_the_shards_may_name_no_function(shards):
    index, state = pickle.dumps(print), torch.load(shards.parent / "checkpoint.pt")
    (shards / ".metadata").write_bytes(index)
    state["shards"]["files"][".metadata"] = zlib.crc32(index)
    torch.save(state, shards.parent / "checkpoint.pt")
    with pytest.raises(PrectrainError, match=r"builtins\.print"):
        fresh(5).load(shards.parent)
