"""The run folders of prectrain 0.1.0 are still found and opened."""

import shutil

import pytest
import torch
from toys import ROOT

from prectrain.cli.tasks import TASKS

# The start of checkpoints/settings.sha256, as that release wrote it.
DIGESTS = {
    "cnn_bce": "a90b384e943665cb",
    "gpt_tiny": "2f01ee564db61469",
    "lenet5_bf16": "b3f6d14f6ba18dd8",
    "lenet5_bf16_amp": "92d4cfd191637f2e",
    "mlp_fp16_layer": "87aca5d6dbf55ba0",
    "resnet18_multitask": "32da01209de96868",
    "lenet5_bf16 precision.layers.features.0=fp32 optimizer=sgd": "52cdaba9dbd3746b",
    "lenet5_bf16 trainer.cuda_graph=auto sweep.metric=val/accuracy": "b3f6d14f6ba18dd8",
}


@pytest.mark.parametrize("command", DIGESTS)
def test_a_bundled_recipe_keeps_its_digest(cli, monkeypatch, command):
    monkeypatch.setitem(TASKS, "train", lambda job: print(job.identity))
    assert cli(f"recipe={command}").output.startswith(DIGESTS[command])


def test_a_run_folder_is_continued(cli, project, weights):
    """The folder is from `recipe=tiny precision=bf16-pure`, which trains for one epoch."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "run-0.1.0", project / "out" / "old")
    resumed = cli("recipe=tiny precision=bf16-pure resume=auto epochs=2")
    assert resumed.summary["resumed_from"] == str(project / "out" / "old" / "checkpoints" / "last.pt")
    by_name = cli("recipe=tiny precision=bf16-pure resume=out/old epochs=2")
    by_folder = cli("resume=out/old epochs=2")
    assert by_folder.summary["identity"] == resumed.summary["identity"]
    for other in (by_name, by_folder):
        torch.testing.assert_close(weights(other.folder), weights(resumed.folder), rtol=0, atol=0)
    whole = cli("recipe=tiny precision=bf16-pure epochs=2")
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), rtol=0, atol=0.01)
