import json
import logging
import os
import shlex
import sys

import pytest
import yaml
from hydra.core.config_store import ConfigStore

from prectrain import PrecisionPolicy
from prectrain.cli import catalog
from prectrain.cli.arguments import parse, tidy
from prectrain.cli.catalog import Catalog, read_yaml
from prectrain.precision.policy import layers_override

EXCEPTIONS = "defaults: [tiny]\nprecision:\n  name: bf16-amp\n  layers: {fc1: fp16-pure, '*.bias': fp32}\n"


def test_help_and_a_bare_call_list_the_recipes(cli):
    for command, status in (("--help", 0), ("", 2)):
        result = cli(command)
        assert result.status == status
        assert "lenet5_bf16 " in result.output and "A user's own recipe." in result.output


@pytest.mark.parametrize(
    ("spelling", "name"), [("BF16-Mixed", "bf16-amp"), ("16-mixed", "fp16-amp"), ("bf16-true", "bf16-pure")]
)
def test_other_frameworks_spellings(cli, spelling, name):
    summary = cli(f"recipe=tiny precision={spelling}").summary
    assert (summary["precision"], summary["loss_scaling"]) == (name, name == "fp16-amp")


def test_the_command_line_beats_the_recipe(cli, project):
    (project / "recipes" / "mixed.yaml").write_text(EXCEPTIONS)
    assert cli("recipe=mixed").summary["loss_scaling"]
    plain = cli("recipe=mixed precision=32-true").summary
    assert (plain["policy"], plain["loss_scaling"]) == (PrecisionPolicy().to_dict(), False)
    kept = cli("recipe=mixed precision=bf16-pure precision.update=nearest precision.fp32_ops=[tanh]")
    layers = {"fc1": "fp16-pure", "*.bias": "fp32"}
    assert kept.summary["policy"] == PrecisionPolicy("bf16-pure", layers, "nearest", fp32_ops=["tanh"]).to_dict()
    assert "'fc1': 'fp16-pure'" in kept.output


@pytest.mark.parametrize(
    ("arguments", "layers"),
    [
        ("+precision.layers.features.0=fp32", [("fc1", "fp16-pure"), ("*.bias", "fp32"), ("features.0", "fp32")]),
        ("precision.layers.fc1=bf16-true", [("*.bias", "fp32"), ("fc1", "bf16-pure")]),
        ("precision=fp32 precision.layers.f*.[0-1]=bf16-amp", [("f*.[0-1]", "bf16-amp")]),
        ("'precision.layers={}'", []),
        (
            layers_override({"features.[!1]*": "fp32", "*.bias": "bf16-amp", "fc1": "fp32"}),
            [("features.[!1]*", "fp32"), ("*.bias", "bf16-amp"), ("fc1", "fp32")],
        ),
    ],
)
def test_layers_from_the_command_line_come_last(cli, project, arguments, layers):
    (project / "recipes" / "mixed.yaml").write_text(EXCEPTIONS)
    assert list(cli(f"recipe=mixed {arguments}").summary["policy"]["layers"].items()) == layers


def test_a_pattern_that_looks_like_a_number_keeps_its_digits(cli):
    assert "'0.10' matches no" in cli("recipe=tiny " + layers_override({"0.10": "fp32"})).output


def test_a_pinned_policy_file_replaces_the_recipes_policy(cli, project):
    (project / "recipes" / "mixed.yaml").write_text(EXCEPTIONS)
    pinned = PrecisionPolicy("fp16-amp", {"features.0": "fp32"}).to_dict()
    (project / "my run=1").mkdir()
    (project / "my run=1" / "fp32.yaml").write_text(yaml.safe_dump(pinned))
    assert cli("recipe=mixed 'precision=my run=1/fp32.yaml'").summary["policy"] == pinned
    (project / "empty.yaml").touch()
    assert "empty.yaml: A policy needs its name" in cli("recipe=mixed precision=empty.yaml").output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("place", ["conf", "conf/recipe"])
def test_a_recipe_saved_on_windows_beside_a_broken_one(cli, project, place, encoding):
    text = "# @package _global_\ndefaults:\n  - tiny\n  - override /optimizer: sgd\noptimizer:\n  lr:\xa01e-3\n"
    (project / place).mkdir(parents=True)
    (project / place / "saved.yml").write_text(text, encoding, newline="\r\n")
    (project / place / "torn.yaml").write_text("epochs: 1\n\tseed: 2")
    optimizer = cli("--config-dir conf recipe=saved").config["optimizer"]
    assert optimizer == {"_target_": "torch.optim.SGD", "lr": 0.001, "momentum": 0.9}
    assert "torn.yaml: Not valid YAML at line 2" in cli("recipe=torn --config-dir conf").output


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("recipe=lenet_bf16", "Did you mean 'lenet5_bf16'?"),
        ("precision=bf16", "bf16-amp (fp32 weights, bf16 compute) or bf16-pure"),
        ("precision=bf16-pur", "Did you mean 'bf16-pure'?"),
        ("precision.updates=kahan", "Did you mean 'update'?"),
        ("precision.layers.fc2=fp32", "'fc1'"),
        ("epoch=2", "Did you mean 'epochs'?"),
        ("+epoch=2", "Did you mean 'epochs'?"),
        ("lr=0.1", "Did you mean 'optimizer.lr'?"),
        ("optimiser.lr=0.1", "Did you mean 'optimizer'?"),
        ("optimizer.weight_decy=0.1", "Did you mean 'weight_decay'?"),
        ("optimizer.lr=fast", "optimizer.lr must be a number"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("scheduler.gamma=0.5", "no scheduler is chosen"),
        ("scheduler._target_=torch.optim.lr_scheduler.StepLR", "scheduler.step_size="),
        ("model.widht=3", "Did you mean 'width'?"),
        ("model._target_=mine.Nett", "Did you mean 'Net'?"),
        ("model._target_=mien.Net", "no module 'mien'"),
        ("trainer._target_=mine.Logging trainer.acumulate=2", "Did you mean 'accumulate'?"),
        ("trainer.accumulate=0", "accumulate"),
        ("callbacks.checkpont.every=2", "Did you mean 'checkpoint'?"),
        ("data=image_folder", "data.root="),
        ("epochs=1.5", "epochs must be a whole number"),
        ("seed=-1", "seed must be a whole number"),
        ("device=cuda:99", "cpu"),
        ("task=eval", "Did you mean 'evaluate'?"),
        ("task=export", "resume=PATH"),
        ("resume=absent=é.pt", "absent=é.pt"),
        ("seed=0,1", "--multirun"),
        ("optimizer.betas=[0.9,", "Could not read the argument"),
        ("gpt_tiny", "Did you mean 'recipe=gpt_tiny'?"),
    ],
)
def test_a_mistake_gets_a_short_message(cli, mistake, said):
    result = cli(f"recipe=tiny {mistake}")
    assert result.status == 1
    assert said in result.output and "Traceback" not in result.output


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("defaults: [tiny]\nepohcs: 2", "Did you mean 'epochs'?"),
        ("defaults: [tiny]\ndata: {row: 2}", "Did you mean 'rows'?"),
        ("defaults: [tiny]\nprecision: {layer: {fc1: fp32}}", "Did you mean 'layers'?"),
        ("defaults: [tiny, override /optimiser: sgd]", "Did you mean 'optimizer'?"),
        ("defaults: [tinny]", "Did you mean 'tiny'?"),
        ("default: [tiny]", "Did you mean 'defaults'?"),
        ("defaults: [tiny]\nepochs: ${absent}", "absent"),
        ("defaults: [tiny]\nepochs: 1\nepochs: 2", "duplicate key"),
        ("defaults: [wrong]", "extends itself"),
        ("- tiny", "holds a list"),
        ("```yaml\ndefaults: [tiny]\n```", "Markdown"),
    ],
)
def test_a_mistake_in_a_recipe_gets_a_short_message(cli, project, text, said):
    (project / "wrong.yaml").write_text(text)
    result = cli("recipe=wrong.yaml")
    assert result.status == 1
    assert said in result.output and "Traceback" not in result.output


def test_an_error_in_the_users_code_keeps_its_traceback(cli):
    result = cli("recipe=tiny data._target_=mine.broken")
    assert result.status == 1
    assert "Traceback" in result.output and 'mine.py", line' in result.output
    summary = json.loads((result.folder / "summary.json").read_text())
    assert (summary["status"], summary["error"]) == ("failed", "ValueError: my own mistake")


def test_the_users_model_and_bare_datasets_fit_a_bundled_recipe(cli):
    command = "recipe=lenet5_bf16 model._target_=mine.Net data._target_=mine.datasets data.batch_size=10 epochs=1"
    result = cli(command)
    assert (result.summary["data"], result.summary["metrics"]["step"]) == ("mine.datasets", 7)
    assert "data.channels=1 is left out" in result.output


def test_a_trainer_subclass_with_its_own_and_our_arguments(cli):
    arguments = ["trainer._target_=mine.Logging", "trainer.bonus=2.5", "trainer.accumulate=2"]
    metrics = cli(f"recipe=tiny {shlex.join(arguments)}").summary["metrics"]
    assert (metrics["train/bonus"], metrics["step"]) == (2.5, 2)


def test_max_steps_outlasts_the_recipes_epochs_and_sets_the_schedule(cli):
    history = cli("recipe=tiny max_steps=8 val_every=4 scheduler=cosine").summary["history"]
    assert [row["step"] for row in history] == [4, 8]
    assert history[0]["lr"] == pytest.approx(0.005, rel=0.4) and history[1]["lr"] < 0.001


def test_a_section_can_be_given_inline(cli):
    scheduler = "'scheduler={_target_:torch.optim.lr_scheduler.StepLR,step_size:1,gamma:0.5}'"
    result = cli(f"recipe=tiny {scheduler} 'optimizer={{lr:0.16}}' 'precision={{layers:{{fc1:bf16-pure}}}}'")
    assert result.summary["metrics"]["lr"] == pytest.approx(0.16 / 2**4)
    assert result.summary["policy"]["layers"] == {"fc1": "bf16-pure"}
    assert "Did you mean 'width'" in cli("recipe=tiny 'model={widht:3}'").output


@pytest.mark.usefixtures("no_curves")
def test_a_sweep_keeps_every_layers_argument(cli):
    sweep = cli("-m recipe=tiny precision.layers.features.0=bf16-pure precision.layers.fc1=fp32,fp16-pure")
    summary = json.loads((sweep.folder / "1" / "summary.json").read_text())
    assert summary["policy"]["layers"] == {"features.0": "bf16-pure", "fc1": "fp16-pure"}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((path, [path]) for path in (r"\\server\share\a.pt", "C:\\Program Files (x86)\\d\\", r"C:\(old)")),
        *((path, [path]) for path in (r"..\it's\é=1.pt", "D:\\", r"C:\Smith, J\a", r"data\new")),
        (r"C:\a,\\b\c", [r"C:\a", r"\\b\c"]),
        (r"epoch\=3.pt", ["epoch=3.pt"]),  # Hydra's own escapes
        (r"C:\\data", [r"C:\data"]),
    ],
)
def test_windows_paths(typed, meant):
    [override] = parse([tidy(f"data.root={typed}", Catalog([]))])
    if override.is_sweep_override():
        assert [parse([f"key={each}"])[0].value() for each in override.sweep_string_iterator()] == meant
    else:
        assert [override.value()] == meant


BOMB = "a0: &a0 [x,x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1},*a{n - 1}]\n" for n in range(1, 60))
HOSTILE = {
    "bomb": (BOMB, "more than 20,000 keys and values"),
    "loop": ("a: &a [*a]", "*a at line 1 is inside what it names"),
    "deep": ("a: " + "[" * 900 + "]" * 900, "more than 30 levels"),
    "long": ("# " + "x" * 500_000, "more than 500,000 bytes"),
    "escape": ('resume: "C:\\new\\a"', "line 1 in single quotes"),
    "latin": ("# caf\udce9\nepochs: 1", "Byte 5 is not text in UTF-8"),
}


def test_only_chosen_files_are_read_and_oversized_ones_are_refused(cli, project, monkeypatch):
    (project / "conf" / "model").mkdir(parents=True)
    for name, (text, _) in HOSTILE.items():
        for folder in ("recipes", "conf/model"):
            (project / folder / f"{name}.yaml").write_text(text, errors="surrogateescape")
    opened = []
    monkeypatch.setattr(catalog, "read_yaml", lambda file: opened.append(file.stem) or read_yaml(file))
    assert cli("recipe=tiny -cd conf data.path=model/bomb/${seed} --cfg job").status == 0
    assert "tiny" in opened and not {*HOSTILE, "lenet5_bf16"} & set(opened)
    for name, (_, said) in HOSTILE.items():
        assert said in cli(f"recipe={name}").output
    assert cli("--help").output.count("broken") == len(HOSTILE)


@pytest.mark.usefixtures("no_curves")
def test_files_that_only_hydra_chooses_are_found(cli, project):
    files = {
        "experiment/long.yaml": "# @package _global_\ndefaults: [base, override /optimizer: sgd]\nepochs: 2",
        "experiment/base.yaml": "# @package _global_\nseed: 5",
        "recipe/both.yaml": "defaults: [tiny]\nhydra: {mode: MULTIRUN, sweeper: {params: {optimizer: 'sgd,adamw'}}}",
    }
    for name, text in files.items():
        (project / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (project / "conf" / name).write_text(text)
    ConfigStore.instance().repo.pop("optimizer", None)  # as earlier commands in this process left it
    assert "AdamW" in cli("recipe=both -cd conf").output
    config = cli("recipe=tiny +experiment=long -cd conf").config
    assert (config["seed"], config["epochs"], config["optimizer"]["momentum"]) == (5, 2, 0.9)
    assert "Did you mean 'long'" in cli("recipe=tiny +experiment=lon -cd conf").output
    assert len(list(cli("-m recipe=tiny 'precision=glob(bf16*)'").folder.glob("*/summary.json"))) == 2


def test_hydras_flags_work_and_the_process_is_left_as_it_was(cli):
    before = list(sys.argv), dict(os.environ, CALL=""), list(logging.root.handlers), logging.root.level
    first = cli("recipe=tiny seed=3")
    (first.folder / ".hydra" / "config.yaml").rename(first.folder / "again.yaml")
    assert cli(f"-cp {first.folder} -cn again").summary["metrics"] == first.summary["metrics"]
    assert cli("recipe=gpt_tiny -c job --resolve -p data.context").output.strip() == "64"
    assert "--multirun" in cli("--hydra-help").output
    assert "recipe/tiny" in cli("recipe=tiny --info defaults").output
    assert before == (sys.argv, dict(os.environ, CALL=""), logging.root.handlers, logging.root.level)


@pytest.mark.parametrize("command", ["recipe=tiny 'callbacks=[ema, Early-Stopping]'", "recipe=both"])
def test_callbacks_can_be_combined(cli, project, command):
    (project / "recipes" / "both.yaml").write_text("defaults: [tiny]\ncallbacks: [ema, early_stopping]")
    assert cli(command).config["callbacks"].keys() >= {"ema", "early_stopping", "checkpoint"}


@pytest.mark.usefixtures("no_curves")
def test_a_sweep_over_lists_of_callbacks(cli):
    sweep = cli("-m recipe=tiny 'callbacks=[ema,early_stopping],[],ema'")
    written = [yaml.safe_load(path.read_text())["callbacks"] for path in sorted(sweep.folder.glob("*/config.yaml"))]
    assert [sum(map(bool, each.values())) for each in written] == [6, 0, 5]
    assert "Did you mean 'ema'" in cli("recipe=tiny callbacks=[emma,wandb]").output
