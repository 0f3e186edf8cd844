"""Each bundled recipe learns. Only the first runs at full length."""

import csv
import json
import sys

import pytest
import torch
from PIL import Image
from pretrained import save_tiny_bert, save_tiny_llama

MOODS = {"yay": "glad", "boo": "sad", "hmm": "unsure"}


def test_lenet5_bf16_reaches_95_percent_in_real_bf16(cli):
    result = cli("recipe=lenet5_bf16 device=cpu")
    summary = result.summary
    assert summary["metrics"]["val/accuracy"] >= 0.95
    assert (summary["precision"], summary["loss_scaling"], summary["repairs"]) == ("bf16-pure", False, [])
    assert summary["data"] == "mnist_sample" and "data=mnist" in result.output


@pytest.mark.parametrize(
    ("command", "least", "precision"),
    [
        ("lenet5_bf16_amp epochs=1 optimizer=sgd", 0.8, "bf16-amp"),
        ("cnn_bce epochs=1", 0.9, "bf16-pure"),
        ("mlp_fp16_layer epochs=1", 0.85, "fp32"),
        ("resnet18_multitask max_steps=30 data.batch_size=32 data.size=16", 0.5, "bf16-pure"),
        ("gpt_tiny max_steps=80 model.width=64 model.context=16", 0.25, "bf16-pure"),
    ],
)
def test_a_recipe_learns(cli, command, least, precision):
    summary = cli(f"recipe={command} device=cpu").summary
    assert summary["metrics"]["val/accuracy"] >= least
    assert (summary["precision"], summary["loss_scaling"]) == (precision, command.startswith("mlp_fp16"))
    if command.startswith("cnn_bce"):
        assert any("binary_cross_entropy" in repair["op"] for repair in summary["repairs"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_tiny_llama(folder := tmp_path_factory.mktemp("llama"))
    return folder


def predictions(result):
    assert result.status == 0, result.output
    with (result.folder / "predictions.csv").open(newline="") as file:
        return [(row["item"], row["class"]) for row in csv.DictReader(file)]


def test_lora_lm_saves_adapters_that_peft_loads(cli, project, llama):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    (project / "song.txt").write_text("row your boat. " * 128)
    command = f"recipe=lora_lm model.name={llama} data.path=song.txt data.context=15 device=cpu"
    trained = cli(f"{command} optimizer.lr=0.02 epochs=2")
    loss = trained.summary["metrics"]["val/loss"]
    assert loss < 2.5  # guessing among 101 tokens scores 4.6
    assert all("lora_" in name for name in torch.load(trained.folder / "checkpoints" / "best.pt")["model"])

    command += f" resume={trained.folder}/checkpoints/best.pt"
    exported = cli(f"{command} task=export precision=fp32")
    assert exported.status == 0, exported.output
    model = AutoPeftModelForCausalLM.from_pretrained(exported.folder / "pretrained")
    tokenizer = AutoTokenizer.from_pretrained(exported.folder / "pretrained")
    ids = tokenizer(["row your boat. "], return_tensors="pt")["input_ids"]
    expected = model(ids, labels=ids)
    assert expected.loss.item() == pytest.approx(loss, rel=0.03)
    tokens = torch.load(cli(f"{command} task=predict precision=fp32").folder / "predictions.pt")
    assert tokens[0].equal(expected.logits[0].argmax(-1))


def test_lora_lm_follows_trl_on_one_file_and_seed(cli, project, llama):
    """So the two start from the same adapters, and shuffle, clip and step alike."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    records = [{"prompt": f"{number}*7=", "completion": str(7 * number)} for number in range(10)]
    (project / "sums.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = SFTConfig(
        "trl",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        seed=42,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    theirs = SFTTrainer(str(llama), settings, train_dataset=Dataset.from_list(records), peft_config=lora)
    theirs.train()
    data = "data.path=sums.jsonl data.batch_size=4 data.val_fraction=0 data.val=sums.jsonl"
    training = "optimizer.lr=0.01 scheduler=none epochs=2 seed=42 precision=fp32 callbacks.jsonl.every=1"
    ours = cli(f"recipe=lora_lm model.name={llama} model.dropout=0 {data} {training}")
    rows = map(json.loads, (ours.folder / "metrics.jsonl").read_text().splitlines())
    expected = [row["loss"] for row in theirs.state.log_history if "loss" in row]
    assert [row["train/loss"] for row in rows if "val/loss" not in row] == pytest.approx(expected, abs=1e-3)
    assert len(expected) == 6


def test_text_classifier_learns_a_table_and_labels_another(cli, project, llama):
    rows = "".join(f"{number} {word},{mood}\n" for number in range(20) for word, mood in MOODS.items())
    (project / "moods.csv").write_text("review,mood\n" + rows)
    (project / "new.jsonl").write_text('{"review": "77 yay"}\n{"review": "7 boo"}\n')
    command = f"recipe=text_classifier model.name={llama} data.path=moods.csv data.text=review data.label=mood"
    trained = cli(f"{command} optimizer.lr=0.01 epochs=4")
    assert trained.summary["metrics"]["val/accuracy"] == 1
    labelled = cli(f"{command} task=predict data.predict=new.jsonl resume={trained.folder}/checkpoints/last.pt")
    assert predictions(labelled) == [("new.jsonl line 1", "glad"), ("new.jsonl line 2", "sad")]


@pytest.mark.parametrize("precision", ["bf16-amp", "bf16-pure"])
def test_text_classifier_learns_numbers_far_from_zero(cli, project, precision):
    from transformers import pipeline

    years = {"aaa": 2001, "bbb": 2003, "ccc": 2005}  # which bf16 cannot tell apart
    save_tiny_bert(project / "bert")
    rows = "".join(f"{word}{number},{year}\n" for number in range(10) for word, year in years.items())
    (project / "years.csv").write_text("text,label\n" + rows)
    command = f"recipe=text_classifier model.name=bert data.path=years.csv data.problem=regression {precision=!s}"
    trained = cli(f"{command} optimizer.lr=0.01 epochs=15 callbacks.tensorboard=null")
    assert trained.summary["metrics"]["val/mae"] < 0.5
    exported = cli(f"resume={trained.folder} task=export")
    assert exported.status == 0, exported.output
    scores = pipeline("text-classification", str(exported.folder / "pretrained"))([f"{word}1" for word in years])
    assert [each["score"] for each in scores] == pytest.approx(list(years.values()), abs=0.5)


def test_text_classifier_learns_several_labels_in_a_row(cli, project):
    save_tiny_bert(project / "bert")
    tags = {"aaa": ["x"], "bbb": ["x", "y"], "ccc": []}
    records = [{"text": f"{word}{number}", "label": each} for number in range(10) for word, each in tags.items()]
    (project / "tags.json").write_text(json.dumps(records))
    trained = cli("recipe=text_classifier model.name=bert data.path=tags.json optimizer.lr=0.01 epochs=15")
    metrics = trained.summary["metrics"]
    assert (metrics["val/accuracy"], metrics["val/f1"], trained.summary["classes"]) == (1, 1, ["x", "y"])


def test_image_classifier_learns_a_folder_and_labels_another(cli, project):
    for path in [*(f"photos/{name}/{n}.jpg" for name in ("red", "blue") for n in range(10)), "new/red/a.png"]:
        (project / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30), path.split("/")[1]).save(project / path)
    command = "recipe=image_classifier model.name=test_convnext model.pretrained=false data.root=photos data.size=32"
    trained = cli(f"{command} data.workers=1 data.batch_size=4 epochs=2 data.mixup=0.2 data.cutmix=1")
    assert (trained.summary["metrics"]["val/accuracy"], trained.summary["classes"]) == (1, ["blue", "red"])
    command += f" data.workers=0 task=predict data.predict=new resume={trained.folder}/checkpoints/last.pt"
    assert predictions(cli(command)) == [("new/red/a.png", "red")]


def test_images_follow_the_backbones_own_size_and_channels(cli):
    model = "model.name=test_vit model.pretrained=false model.img_size=16 model.in_chans=1"
    summary = cli(f"recipe=image_classifier {model} data.workers=0 max_steps=1 precision=fp32").summary
    assert summary["batch"] == ["float32 32 1 16 16", "int64 32"]
    assert "each of data.augment must be a transform" in cli("recipe=image_classifier data.augment=[Flip]").output


@pytest.mark.parametrize(
    ("recipe", "library"), [("lora_lm", "peft"), ("text_classifier", "transformers"), ("image_classifier", "timm")]
)
def test_a_missing_library_is_named(cli, monkeypatch, recipe, library):
    monkeypatch.setitem(sys.modules, library, None)
    result = cli(f"recipe={recipe}")
    assert result.status == 1 and f"pip install {library}" in result.output and "Traceback" not in result.output
