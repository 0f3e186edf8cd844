import json
import os
import re
import socket
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

PREEMPTIBLE = "recipe=tiny callbacks.preempt._target_=mine.Preempt precision=bf16-pure resume=auto"


def assert_equal(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def summaries(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/summary.json"))]


def python(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_run_leaves_its_records_and_a_tidy_log(cli):
    result = cli("recipe=tiny epochs=2")
    written = {path.relative_to(result.folder).as_posix() for path in result.folder.rglob("*")}
    assert written >= {"config.yaml", "metrics.jsonl", "checkpoints/last.pt", "checkpoints/best.pt"}
    assert any(name.startswith("tensorboard/events") for name in written)
    summary = result.summary
    assert summary["metrics"] == summary["history"][-1] and summary["metrics"]["step"] == 8
    assert summary["throughput"] > 0
    assert "\r" not in result.output and result.output.count("val/accuracy") == 2


@pytest.mark.parametrize(("precision", "size"), [("fp32", 16), ("bf16-pure", 10)])
def test_state_memory_counts_what_adam_holds(cli, precision, size):
    parameters = 4 * 512 + 512 + 512 * 3 + 3
    summary = cli(f"recipe=tiny model.width=512 precision={precision}").summary
    assert summary["state_memory"] / parameters == pytest.approx(size, abs=0.05)


def test_a_sweeps_jobs_equal_single_runs_and_a_failure_is_a_row(cli, weights):
    follows_seed = "trainer._target_=mine.Logging trainer.bonus=${seed}"
    sweep = cli(f"-m recipe=tiny precision=16-mixed,FP32 seed=0,-1,1 {follows_seed}")
    assert sweep.status == 1
    assert_equal(weights(sweep.folder / "5"), weights(cli("recipe=tiny seed=1").folder))
    page = (sweep.folder / "report.html").read_text()
    for text in (sweep.output.rpartition("gap to fp32")[2], page):
        assert "within seed noise" in text and "seed must be a whole number" in text
    (sweep.folder / "report.html").unlink()
    assert cli(f"report {sweep.folder}").output.strip() in sweep.output
    assert (sweep.folder / "report.html").exists()


@pytest.mark.usefixtures("no_curves")
def test_policies_share_initial_weights_and_batch_order(cli):
    command = "recipe=tiny data._target_=mine.datasets data.batch_size=4 optimizer.lr=0 callbacks.jsonl.every=1"
    sweep = cli(f"-m {command} precision=fp32,fp16-amp,bf16-pure")
    logs = [path.read_text().splitlines() for path in sorted(sweep.folder.glob("*/metrics.jsonl"))]
    exact, *others = ([json.loads(line)["train/loss"] for line in lines] for lines in logs)
    assert others == [pytest.approx(exact, abs=0.02)] * 2 and max(exact) - min(exact) > 0.2


@pytest.mark.parametrize("place", ["", "hydra.run.dir=fixed"])
def test_the_same_command_continues_a_preempted_run(cli, project, monkeypatch, weights, place):
    expected = weights(cli("recipe=tiny precision=bf16-pure epochs=3 hydra.run.dir=whole").folder.parents[1] / "whole")
    monkeypatch.setenv("PREEMPT_AT", "6")
    assert cli(f"{PREEMPTIBLE} {place} epochs=2").status == 130
    monkeypatch.delenv("PREEMPT_AT")
    other = cli(f"{PREEMPTIBLE} {place} seed=1")
    assert "starts afresh" in other.output
    resumed = cli(f"{PREEMPTIBLE} {place} epochs=3")
    assert "epoch 1 " not in resumed.output and "epoch 2 " in resumed.output
    assert_equal(weights(project / "fixed" if place else resumed.folder), expected)


@pytest.mark.parametrize("place", ["", "hydra.sweep.dir=fixed"])
@pytest.mark.usefixtures("no_curves")
def test_each_job_of_a_sweep_finds_its_own_checkpoint(cli, project, weights, place):
    cli(f"-m recipe=tiny resume=auto seed=0,1 {place}")
    again = cli(f"-m recipe=tiny resume=auto seed=2,0,1 epochs=2 {place}")
    folder = project / "fixed" if place else again.folder
    assert [bool(summary["resumed_from"]) for summary in summaries(folder)] == [False, True, True]
    assert_equal(weights(folder / "2"), weights(cli("recipe=tiny seed=1 epochs=2").folder))


def test_a_fresh_run_overwrites_nothing_of_an_earlier_one(cli, project):
    def contents():
        files = [path for path in (project / "fixed").rglob("*") if path.is_file()]
        return {path.read_bytes() for path in files if path.suffix != ".log" and ".hydra" not in path.parts}

    cli("recipe=tiny epochs=2 hydra.run.dir=fixed")
    before = contents()
    assert "from an earlier run" in cli("recipe=tiny hydra.run.dir=fixed").output
    assert before < contents()
    assert len((project / "fixed" / "metrics.jsonl").read_text().splitlines()) == 1
    assert torch.load(project / "fixed" / "checkpoints-1" / "last.pt")["global_step"] == 8
    assert json.loads((project / "fixed" / "summary-1.json").read_text())["metrics"]["step"] == 8
    for arguments in ("epochs=1.5", "task=evaluate resume=fixed/checkpoints/last.pt"):
        before = contents()
        cli(f"recipe=tiny hydra.run.dir=fixed {arguments}")
        assert before < contents() and (project / "fixed" / "checkpoints" / "last.pt").exists()


def test_resuming_falls_back_on_the_newest_whole_checkpoint(cli, weights):
    command = "recipe=tiny resume=auto callbacks.checkpoint.every=3 callbacks.checkpoint.monitor=null"
    first = cli(f"{command} epochs=2").folder / "checkpoints"
    expected = weights(first.parent)
    os.truncate(first / "last.pt", 900)
    second = cli(f"{command} epochs=2")
    assert second.summary["resumed_from"] == str(first / "step-6.pt")
    assert_equal(weights(second.folder), expected)
    os.truncate(second.folder / "checkpoints" / "last.pt", 900)
    (first / "last.pt").unlink()
    assert cli(f"{command} epochs=2").summary["resumed_from"] == str(first / "step-6.pt")


@pytest.mark.usefixtures("no_curves")
def test_a_sweep_optimises_and_ranks_by_any_metric(cli):
    command = "recipe=tiny sweep.metric=val/accuracy +hydra.callbacks.results._target_=mine.Results"
    sweep = cli(f"-m {command} epochs=3 optimizer.lr=0,0.05")
    scores = [summary["metrics"]["val/accuracy"] for summary in summaries(sweep.folder)]
    assert scores[0] < scores[1] and f"returned {-scores[1]}" in sweep.output  # sweepers minimise
    assert "sweep      val/accuracy, higher is better" in sweep.output
    assert "monitor    val/loss, lower is better (Checkpoint)" in sweep.output
    assert re.search(r"highest first\nrank.*\n1 .*lr=0.05 +1\n2 .*lr=0 +0\n", sweep.output)
    assert re.search(r"lowest first\nrank.*\n1 .*lr=0 ", cli(f"report {sweep.folder} --mode min").output)
    maximising = cli(f"{command} +hydra.sweeper.direction=maximize")
    assert f"returned {maximising.summary['metrics']['val/accuracy']}" in maximising.output
    misspelt = cli("recipe=tiny epochs=2 sweep.metric=val/acc").output
    assert "Did you mean 'val/accuracy'" in misspelt and "epoch 2" not in misspelt


def test_named_parts_sets_and_parameter_groups(cli, project, weights):
    (project / "recipes" / "parts.yaml").write_text(
        "defaults: [tiny]\ndata: {_target_: mine.named}\n"
        "trainer: {inputs: x, param_groups: {features.0: {lr: 0.5, weight_decay: 0.1}, fc1: {lr: 0.5}}}"
    )
    groups = "trainer.param_groups.features.0.lr=0 'trainer.param_groups={fc1.b*:{frozen:true}}'"
    trained = cli(f"recipe=parts trainer.targets=y {groups}")
    assert list(trained.config["trainer"]["param_groups"].items()) == [
        ("fc1", {"lr": 0.5}),
        ("features.0", {"lr": 0, "weight_decay": 0.1}),
        ("fc1.b*", {"frozen": True}),
    ]
    torch.manual_seed(0)
    initial = sys.modules["mine"].Net().state_dict()
    assert [name for name, each in weights(trained.folder).items() if not each.equal(initial[name])] == ["fc1.weight"]
    command = f"recipe=parts trainer.targets=[y] resume={trained.folder}/checkpoints/best.pt"
    scores = cli(f"{command} task=evaluate").summary["metrics"]
    assert scores == {key: trained.summary["metrics"][key] for key in scores} and "val/far/accuracy" in scores
    assert torch.load(cli(f"{command} task=predict").folder / "predictions-far.pt").shape == (24, 3)


@pytest.mark.usefixtures("no_curves")
def test_jobs_that_differ_only_in_length_do_not_share_a_checkpoint(cli):
    sweep = cli("-m recipe=tiny resume=auto epochs=2,1")
    assert [(each["resumed_from"], each["metrics"]["step"]) for each in summaries(sweep.folder)] == [
        (None, 8),
        (None, 4),
    ]


def test_evaluate_and_export_an_fp32_checkpoint_in_bf16(cli, weights):
    import mine

    trained = cli("recipe=tiny epochs=3")
    command = f"recipe=tiny precision=bf16-pure checkpoint={trained.folder}/checkpoints/last.pt"
    model = mine.Net().eval()
    model.load_state_dict(weights(trained.folder))
    torch.manual_seed(2**31)
    inputs, labels = mine.datasets()["val"].tensors

    scored = cli(f"{command} task=evaluate").summary
    assert scored["metrics"]["val/loss"] == pytest.approx(F.cross_entropy(model(inputs), labels).item(), rel=0.01)
    predicted = cli(f"{command} task=predict precision=fp32").folder
    torch.testing.assert_close(torch.load(predicted / "predictions.pt"), model(inputs))
    table = np.loadtxt(predicted / "predictions.csv", "f4", delimiter=",", skiprows=1)
    torch.testing.assert_close(torch.tensor(table[:, 1:]), model(inputs))
    assert scored["agreement"] > 0.9 and 1e-4 < scored["output_error"] < 0.02 and scored["throughput"] > 0

    exported = cli(f"{command} task=export precision.layers.fc1=fp32")
    stored = load_file(exported.folder / "model.safetensors")
    assert (stored["features.0.weight"].dtype, stored["fc1.weight"].dtype) == (torch.bfloat16, torch.float32)
    program = torch.export.load(exported.folder / "model.pt2").module()
    torch.testing.assert_close(program(inputs[:5]).float(), model(inputs[:5]), atol=0.03, rtol=0)


def test_torchrun_writes_one_run_folder(project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    output = python(*launcher.split(), "-m", "prectrain", "recipe=tiny", "hydra.run.dir=out/${now:%S-%f}")
    [folder] = (project / "out").iterdir()
    assert json.loads((folder / "summary.json").read_text())["world_size"] == 2
    assert output.count("val/accuracy") == 1 and (folder / "checkpoints" / "last.pt").exists()


def test_joblibs_jobs_start_loader_workers_and_end_in_a_report(project):
    command = "-m prectrain -m recipe=tiny data.workers=1 precision=fp32,bf16-mixed hydra.sweep.dir=out"
    output = python(*command.split(), "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert "cannot tell with one seed" in output
    assert [summary["precision"] for summary in summaries(project / "out")] == ["fp32", "bf16-amp"]


@pytest.mark.usefixtures("no_curves")
def test_a_job_that_submitit_requeues_continues_without_being_asked(cli, project, weights):
    command = "-m recipe=tiny epochs=2 callbacks.limit._target_=mine.TimeOut hydra.sweep.dir=queue"
    assert "Report:" in cli(f"{command} hydra/launcher=submitit_local").output
    [summary] = summaries(project / "queue")
    assert summary["status"] == "finished" and summary["resumed_from"]
    assert_equal(weights(project / "queue" / "0"), weights(cli("recipe=tiny epochs=2").folder))


def test_importing_the_library_leaves_the_heavy_packages_alone():
    code = "import sys, prectrain, prectrain.callbacks, prectrain.data, prectrain.models; print(*sys.modules)"
    heavy = {"hydra", "torchvision", "tensorboard", "matplotlib", "transformers", "timm", "wandb", "mlflow"}
    assert not heavy & set(python("-c", code).split())


def test_profile_leaves_a_trace_and_a_summary(cli):
    result = cli("recipe=tiny task=profile profile.steps=2 trainer.memory=off")
    assert result.summary["profile"] and json.loads((result.folder / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize("passed", [True, False])
def test_the_doctor_needs_no_recipe_and_sets_the_exit_status(cli, monkeypatch, passed):
    run_doctor = Mock(return_value=Mock(passed=passed))
    monkeypatch.setattr("prectrain.cli.tasks.run_doctor", run_doctor)
    result = cli("task=doctor device=cpu doctor.only=[fp32]")
    run_doctor.assert_called_once_with("cpu", result.folder, only=["fp32"])
    assert result.status == (0 if passed else 1) and not (result.folder / "summary.json").exists()
