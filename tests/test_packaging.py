import json
import os
import subprocess
import sys
import tarfile
import zipfile

from toys import ROOT


def test_a_wheel_built_from_the_sdist_runs_a_recipe_from_any_folder(tmp_path):
    def build(kind, folder):
        command = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", tmp_path / kind]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return next((tmp_path / kind).iterdir())

    with tarfile.open(build("sdist", ROOT)) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    with zipfile.ZipFile(build("wheel", next((tmp_path / "source").iterdir()))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = "import prectrain, runpy; print(prectrain.__file__); runpy.run_module('prectrain', run_name='__main__')"
    arguments = ["recipe=lenet5_bf16", "max_steps=2", "hydra.run.dir=run"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout.startswith(str(tmp_path / "site")), result.stderr
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["metrics"]["step"] == 2
