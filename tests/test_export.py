import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toys import POLICIES, Net, run_python

from prectrain import PrecisionPolicy, PrectrainError, Trainer
from prectrain.export import export

RUNNER = """
import sys, torch
for folder in sys.argv[1:]:
    program = torch.export.load(folder + "/model.pt2").module()
    torch.save([program(x) for x in torch.load(folder + "/inputs.pt")], folder + "/outputs.pt")
assert "prectrain" not in sys.modules
"""


def test_programs_run_without_prectrain_at_any_batch_size(tmp_path):
    def forward(m, x):
        return m.body(x) @ torch.eye(3, dtype=torch.float64)  # needs a repair

    inputs, expected = [torch.randn(size, 1, 6, 6) for size in (1, 4, 9)], {}
    for name in POLICIES:
        body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, 3))
        policy = PrecisionPolicy(name, layers={"body.4": "fp32"}, emulate="never")
        trainer = Trainer(Net(forward, body=body), precision=policy, device="cpu")
        weights = load_file(export(trainer, (inputs[0], None), tmp_path / name)[0])
        torch.testing.assert_close(weights, dict(trainer.model.state_dict()), rtol=0, atol=0)
        assert (weights["body.0.weight"].element_size() == 2) == ("pure" in name)
        torch.save(inputs, tmp_path / name / "inputs.pt")
        expected[name] = trainer.predict(inputs)
    result = run_python("-c", RUNNER, *(tmp_path / name for name in POLICIES))
    assert result.returncode == 0, result.stderr
    for name in POLICIES:
        torch.testing.assert_close(torch.load(tmp_path / name / "outputs.pt"), expected[name], rtol=1e-5, atol=1e-5)


def test_a_model_that_cannot_be_traced_is_explained_and_nothing_is_written(tmp_path):
    trainer = Trainer(Net(lambda m, x: x if x.sum() > 0 else -x), device="cpu")
    with pytest.raises(PrectrainError, match=r"(?s)cannot trace.*Remove control flow"):
        export(trainer, torch.ones(2, 2), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_language_model_with_its_labels_runs_at_other_sizes(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    def batch(*shape):
        ids = torch.randint(32, shape)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    trainer = Trainer(LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), device="cpu")
    program = torch.export.load(export(trainer, batch(4, 6), tmp_path)[1]).module()
    for other in (batch(1, 6), batch(3, 11)):
        ours, expected = program(**other), trainer.model.eval()(**other)
        torch.testing.assert_close((ours["loss"], ours["logits"]), (expected.loss, expected.logits))
