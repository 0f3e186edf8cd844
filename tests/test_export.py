import zipfile
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toys import POLICIES, Net, classes, mlp, run_python, trainer_for

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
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


@pytest.mark.parametrize("precision", ["fp32", "fp16-amp"])
def test_onnx_agrees_with_predict_and_no_file_holds_the_batch_or_our_paths(tmp_path, precision):
    import onnxruntime

    trainer, private = trainer_for(mlp(), precision), torch.randn(8, 6)
    program, folder = export(trainer, (private, None), tmp_path, ["pt2", "onnx"])
    with zipfile.ZipFile(program) as archive:
        contents = [*map(archive.read, archive.namelist()), (folder / "model.onnx").read_bytes()]
    for secret in (private[0].numpy().tobytes(), torch.__path__[0].encode()):
        assert not any(secret in content for content in contents)
    [found] = onnxruntime.InferenceSession(folder / "model.onnx").run(["output"], {"args_0": private[:3].numpy()})
    [expected] = trainer.predict([private[:3]])
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=0, atol=1e-6 if precision == "fp32" else 2e-3)
    with pytest.raises(PrectrainError, match="lacks the bf16"):
        export(trainer_for(mlp(), "bf16-amp"), private, tmp_path, "onnx")


def test_a_schedule_free_optimizers_evaluation_weights_are_written_during_training(tmp_path):
    from schedulefree import AdamWScheduleFree

    class Exporting(Callback):
        def on_step_end(self, trainer, logs):
            export(trainer, None, tmp_path, "safetensors")

    optimizer, model = partial(AdamWScheduleFree, lr=0.1), mlp()
    plain = mlp()
    plain.load_state_dict(model.state_dict())
    trainer_for(model, optimizer=optimizer, callbacks=[Exporting()]).fit(classes())
    reference = optimizer(plain.parameters())
    reference.train()
    for x, y in classes():
        reference.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        reference.step()
    reference.eval()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(plain.state_dict()))
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]  # it replaced its own


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True, "modules_to_save": ["norm"]}, {"target_modules": ["lm_head"]}]
)
def test_a_merged_model_keeps_what_a_bf16_adapter_learnt(tmp_path, options):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes))
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))
    trainer, ids = Trainer(model, precision="bf16-pure", device="cpu"), torch.randint(32, (2, 6))
    [before] = trainer.predict([{"input_ids": ids}])
    merged = AutoModelForCausalLM.from_pretrained(export(trainer, None, tmp_path, "merged")[0])
    assert merged.config.tie_word_embeddings == ("target_modules" not in options)
    assert trainer.predict([{"input_ids": ids}])[0].logits.equal(before.logits)
    torch.testing.assert_close(merged(ids).logits, before.logits, rtol=0, atol=0.02)
    torch.testing.assert_close(merged(ids).logits, model.float().eval()(ids).logits)
