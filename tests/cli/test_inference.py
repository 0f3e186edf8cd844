"""From a run folder to a model in use."""

import csv
import json
import shutil
import sys

import pytest
import torch
from PIL import Image
from pretrained import save_tiny_llama
from safetensors.torch import load_file

from prectrain.cli.predictions import predicted_rows

SECRET = "made-up-token-42"


def table(result, name="predictions"):
    assert result.status == 0, result.output
    with (result.folder / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def lines(result, name="predictions"):
    return [json.loads(line) for line in (result.folder / f"{name}.jsonl").read_text().splitlines()]


def outputs(result):
    assert result.status == 0, result.output
    return torch.load(result.folder / "predictions.pt")


def put_images(folder, shade, count):
    folder.mkdir(parents=True)
    for number in range(count):
        Image.new("L", (8, 8), shade + number).save(folder / f"{number}.png")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_tiny_llama(folder := tmp_path_factory.mktemp("llama"))
    return folder


def test_a_moved_run_folder_is_all_that_each_task_needs(cli, project, weights):
    settings = "model.width=5 precision=bf16-pure precision.layers.fc1=fp32 callbacks.tensorboard=null"
    whole, first = cli(f"recipe=tiny {settings} epochs=3"), cli(f"recipe=tiny {settings} max_steps=4")
    expected = first.summary["metrics"]
    first.folder.rename(project / "moved")
    (project / "recipes" / "tiny.yaml").unlink()

    scored = cli("task=evaluate resume=moved")
    assert f"config     {project}/moved/config.yaml" in scored.output and "checkpoints/best.pt" in scored.output
    assert scored.summary["metrics"]["val/loss"] == expected["val/loss"] and scored.summary["recipe"] == "tiny"
    assert cli("task=evaluate checkpoint=moved/checkpoints/last.pt precision=fp32").summary["output_error"] == 0
    more = cli("resume=moved epochs=3")
    torch.testing.assert_close(weights(more.folder), weights(whole.folder), rtol=0, atol=0)
    assert more.summary["identity"] == whole.summary["identity"]
    assert not first.folder.exists() and not (more.folder / "tensorboard").exists()

    sweep = cli(f"-m task=evaluate resume=moved,{whole.folder}")
    scores = [json.loads((sweep.folder / job / "summary.json").read_text())["metrics"]["val/loss"] for job in "01"]
    assert scores == [expected["val/loss"], whole.summary["metrics"]["val/loss"]]
    assert "Name one of the runs" in cli(f"task=evaluate resume={project}/out").output


def test_a_checkpoint_is_used_with_the_config_that_trained_it(cli, project):
    place = "hydra.run.dir=fixed"
    for command in ("recipe=tiny model.width=5", "recipe=tiny model.width=6", "recipe=tiny model.widht=7"):
        cli(f"{command} {place}")
    assert cli(f"task=predict resume=fixed precision=bf16-amp {place}").status == 0
    for path, width in (("fixed", 6), ("fixed/checkpoints-1/last.pt", 5)):
        config = cli(f"task=evaluate resume={path}").config
        assert (config["model"]["width"], config["precision"]["name"]) == (width, "fp32")
    shutil.copy(project / "fixed" / "checkpoints" / "last.pt", project / "alone.pt")
    (project / "config.yaml").write_text("model: {_target_: mine.broken}")  # another program's
    assert "Add recipe=NAME" in cli("task=predict resume=alone.pt").output


def test_a_second_result_in_a_folder_overwrites_nothing(cli, project):
    runs = [cli(f"recipe=tiny seed={seed}").folder for seed in (0, 1)]
    for task, name in (("predict", "predictions.csv"), ("export export.format=safetensors", "model.safetensors")):
        contents = []
        for run in runs:
            assert cli(f"task={task} resume={run} hydra.run.dir=fixed").status == 0
            contents.append((project / "fixed" / name).read_bytes())
        [kept] = (project / "fixed").glob(f"previous-*/{name}")
        assert kept.read_bytes() == contents[0] != contents[1]


def test_no_record_holds_a_value_from_the_environment(cli, project, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    (project / "recipes" / "private.yaml").write_text(
        "defaults: [tiny]\nlogin: {token: '${oc.env:TOKEN}'}\n"
        "data: {_target_: mine.private, login: '${login}', urls: ['https://${oc.env:TOKEN}@store']}"
    )
    sweep = cli("-m recipe=private data.fails=false,true")
    assert "no access with ${oc.env:TOKEN}" in (sweep.folder / "report.html").read_text()
    results = [sweep, cli(f"task=predict resume={sweep.folder}/0")]
    results.append(cli("recipe=tiny 'seed=${oc.env:TOKEN}' 'precision.name=${oc.env:TOKEN}'"))
    assert results[1].config["data"]["login"] == "${login}" and len(table(results[1])) == 32
    files = [path for path in (project / "out").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert not any(SECRET in result.output for result in results)
    monkeypatch.delenv("TOKEN")
    assert "'TOKEN' not found" in cli(f"task=predict resume={sweep.folder}/0").output


@pytest.mark.usefixtures("no_curves")
def test_runs_that_differ_only_in_the_environment_are_not_pooled(cli, monkeypatch):
    for rate in ("0.1", "0.01"):
        monkeypatch.setenv("RATE", rate)
        cli("recipe=tiny 'optimizer.lr=${oc.decode:${oc.env:RATE}}'")
    assert "2 trials by" in cli("report out").output


def test_images_are_labelled_with_the_classes_that_were_learnt(cli, project, monkeypatch):
    for folder, shade in (("photos/=cat", 0), ("photos/dog", 240), ("new", 240)):
        put_images(project / folder, shade, 5)
    command = "recipe=mlp_fp16_layer precision=fp32 data=image_folder data.root=photos model.num_classes=auto"
    run = cli(f"{command} epochs=3").folder
    monkeypatch.chdir(project / "new")  # photos is found from where the run was started
    assert cli(f"task=evaluate resume={run} hydra.run.dir={project}/elsewhere").status == 0
    monkeypatch.chdir(project)
    (project / "photos" / "=cat").rename(project / "photos" / "kitten")
    assert cli(f"task=evaluate resume={run}").status == cli(f"{command} resume=auto epochs=4").status == 1
    shutil.rmtree(project / "photos")

    predicted = cli(f"task=predict resume={run} data.predict=new")
    assert [(row["item"], row["class"]) for row in table(predicted)] == [(f"new/{n}.png", "dog") for n in range(5)]
    probabilities = [[float(row[f"probability_{name}"]) for name in ("=cat", "dog")] for row in table(predicted)]
    torch.testing.assert_close(torch.tensor(probabilities), outputs(predicted).softmax(1))
    exported = cli(f"task=export resume={run}")
    assert "made-up batch" in exported.output
    assert json.loads((exported.folder / "classes.json").read_text()) == ["=cat", "dog"]
    assert torch.export.load(exported.folder / "model.pt2").module()(torch.ones(3, 1, 32, 32)).shape == (3, 2)


def test_a_users_loader_with_other_classes_is_refused(cli):
    run = cli("recipe=tiny data._target_=mine.with_classes data.classes=[a,b,c]").folder
    assert "the checkpoint learnt ['a', 'b', 'c']" in cli(f"task=evaluate resume={run} data.classes=[b,c,d]").output
    assert {row["class"] for row in table(cli(f"task=predict resume={run} data.classes=[x,y,z]"))} <= {"a", "b", "c"}


def test_each_row_comes_out_with_its_own_columns_as_text(cli, project, llama):
    moods = {"yay": "=1+1", "boo": "-2"}
    rows = "".join(f"{number} {word},{mood}\n" for number in range(12) for word, mood in moods.items())
    (project / "moods.csv").write_text("text,label\n" + rows)
    run = cli(f"recipe=text_classifier model.name={llama} data.path=moods.csv optimizer.lr=0.01 epochs=6").folder
    (project / "moods.csv").rename(project / "other.csv")
    assert cli(f"task=evaluate resume={run} data.val=other.csv").summary["metrics"]["val/accuracy"] == 1
    given = [["007", "7 yay", "a"], ["-1.5", "", "@x"], ["=A1", '8 "",\nboo', " +cmd"]]
    with (project / "new.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["=id", "text", "class"], *given])

    predicted = cli(f"task=predict resume={run} data.predict=new.csv precision=fp32")
    assert [[row["'=id"], row["class"]] for row in table(predicted)] == [
        ["007", "a"],
        ["-1.5", "'@x"],
        ["'=A1", "' +cmd"],
    ]
    assert [row["predicted_class"] for row in table(predicted)][::2] == ["'=1+1", "-2"]
    assert [[row[key] for key in ("=id", "text", "class")] for row in lines(predicted)] == given

    from transformers import pipeline

    exported = cli(f"task=export resume={run}")
    assert exported.summary["files"] == [str(exported.folder / "pretrained")]
    [found] = pipeline("text-classification", str(exported.folder / "pretrained"))("7 yay")
    assert found == {"label": "=1+1", "score": pytest.approx(lines(predicted)[0]["probability"], abs=1e-4)}


def test_the_columns_suit_the_kind_of_target():
    scores = torch.tensor([[2.0, -1.0]])
    assert predicted_rows(scores, ["x", "y"], "regression") == [{"predicted_x": 2, "predicted_y": -1}]
    sigmoids = {"probability_x": 0.880797, "probability_y": 0.268941}
    assert predicted_rows(scores, ["x", "y"], "multi_label") == [{"classes": ["x"], **sigmoids}]
    assert predicted_rows(scores.sigmoid(), ["x", "y"], "probabilities") == [{"classes": ["x"], **sigmoids}]
    [binary] = predicted_rows(scores[:, :1], ["no", "yes"], "multi_label")
    assert (binary["class"], binary["probability_no"]) == ("yes", 0.119203)
    [many] = predicted_rows(torch.arange(30.0)[None], [f"c{at}" for at in range(30)], "classification")
    assert (len(many), many["class"], many["top5_class"], many["top2_probability"]) == (12, "c29", "c25", 0.232544)


def test_a_chat_model_generates_and_exports_as_its_libraries_do(cli, project, llama):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def chat(prompt):
        return [{"role": "user", "content": prompt}]

    records = [{"messages": [*chat(f"say {number}"), {"role": "assistant", "content": "aye"}]} for number in range(16)]
    (project / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))
    run = cli(f"recipe=lora_lm model.name={llama} data.path=chat.jsonl optimizer.lr=0.01 epochs=3").folder
    (project / "chat.jsonl").unlink()
    command = f"resume={run} precision=fp32"

    assert [path.name for path in map(project.joinpath, cli(f"{command} task=export").summary["files"])] == [
        "pretrained"
    ]
    folder = cli(f"{command} task=export export.format=[adapter,merged]").folder
    assert all("lora_" in name for name in load_file(folder / "pretrained" / "adapter_model.safetensors"))
    prompts = ["say 1", "[well], say ${x} = 'more'"]
    (project / "prompts.txt").write_text("\n".join(prompts))
    command += " task=generate generate.max_new_tokens=6"
    ours = [row["generation"] for row in lines(cli(f"{command} generate.path=prompts.txt"), "generations")]
    for name, loader in (("pretrained", AutoPeftModelForCausalLM), ("merged", AutoModelForCausalLM)):
        model, tokenizer = loader.from_pretrained(folder / name), AutoTokenizer.from_pretrained(folder / name)
        for prompt, text in zip(prompts, ours, strict=True):
            ids = tokenizer.apply_chat_template(chat(prompt), add_generation_prompt=True, return_tensors="pt")
            new = model.generate(**ids, max_new_tokens=6)[0, ids["input_ids"].shape[1] :]
            assert tokenizer.decode(new, skip_special_tokens=True) == text != ""

    typed = cli(f'{command} precision=bf16-pure "generate.prompt={prompts[1]}" generate.temperature=0.5')
    assert cli(f"{command} generate.prompt=x generate.stop_strings=[e]").status == 0
    assert table(typed, "generations")[0]["prompt"] == prompts[1]
    assert "max_tokens" in cli(f"{command} generate.prompt=x generate.max_tokens=1").output
    assert "generate.prompt=TEXT" in cli(command).output


def test_a_users_own_loader_exports_the_models_tokenizer(cli, llama):
    run = cli(f"recipe=lora_lm model.name={llama} data._target_=mine.tokens").folder
    assert (cli(f"task=export resume={run}").folder / "pretrained" / "tokenizer.json").is_file()


def test_a_bf16_run_is_exported_to_onnx_in_fp32(cli):
    import onnxruntime

    run = cli("recipe=tiny precision=bf16-pure").folder
    exported = cli(f"task=export resume={run} export.format=onnx")
    assert "written in fp32" in exported.output
    torch.manual_seed(2**31)
    inputs = sys.modules["mine"].datasets()["val"].tensors[0]
    [found] = onnxruntime.InferenceSession(exported.folder / "onnx" / "model.onnx").run(
        None, {"args_0": inputs.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(found), outputs(cli(f"task=predict resume={run} precision=fp32")))
    assert "Choose from safetensors, pt2, onnx." in cli(f"task=export resume={run} export.format=merged").output
    assert "does not have" in cli(f"task=generate resume={run} generate.prompt=x").output


def test_a_lazy_model_trains_and_predicts(cli):
    trained = cli("recipe=tiny model._target_=mine.lazy")
    assert trained.summary["state_memory"] > 0 and "lazy modules" in trained.output
    assert outputs(cli(f"task=predict resume={trained.folder}")).shape == (32, 3)


def test_a_shuffled_loaders_rows_come_out_whole_and_in_order_as_logits(cli, weights):
    import mine

    run = cli("recipe=tiny model._target_=mine.WithFeatures data._target_=mine.shuffled").folder
    model = mine.Net().eval()
    model.load_state_dict(weights(run))
    torch.manual_seed(2**31)
    inputs = mine.datasets()["val"].tensors[0]
    rows = [list(row.values())[1:] for row in lines(cli(f"task=predict resume={run}"))]
    torch.testing.assert_close(torch.tensor(rows), model(inputs))
    program = torch.export.load(cli(f"task=export resume={run}").folder / "model.pt2").module()
    torch.testing.assert_close(program(inputs)["logits"], model(inputs))


def test_the_tokenizer_is_read_from_where_the_model_is(cli, project, llama):
    shutil.copytree(llama, project / "models" / "v2")
    (project / "a.csv").write_text("text,label\nyay,1\nboo,0\n")
    source = f"model.name={project}/models model.subfolder=v2 data.path=a.csv callbacks.tensorboard=null"
    assert cli(f"recipe=text_classifier {source} epochs=1").status == 0
    run = cli(f"recipe=lora_lm {source} model.layers=q_proj").folder
    assert table(cli(f"resume={run} task=generate generate.prompt=a generate.max_new_tokens=2"), "generations")
    assert (cli(f"resume={run} task=export export.format=merged").folder / "merged" / "tokenizer.json").is_file()
    assert cli(f"recipe=lora_lm {source} data.tokenizer={llama}").status == 0  # which has no such subfolder
    assert "Set data.problem" in cli(f"recipe=text_classifier {source} model.problem=regression").output
