import csv
import json

import pytest
import torch
from pretrained import save_tiny_llama, tiny_tokenizer

from prectrain import PrectrainError, Trainer
from prectrain.base.extras import load_tokenizer
from prectrain.data import token_text
from prectrain.data.chat import read_prompts

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{% if m.role == 'assistant' %}ANSWER{% else %}{{ m.content }}{% endif %}"
    "{% endfor %}{{ '[a]' if add_generation_prompt else '' }}"
)
ANSWER = "{{ m.content }}<end>"
MARKED = "{% generation %}" + ANSWER + "{% endgeneration %};"
PAIRS = [("2+2?", "four"), ("hello there", "hi"), ("sky", "is blue today"), ("bye", "see you")]


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


@pytest.fixture
def model(tmp_path):
    def model(answer=ANSWER):
        torch.manual_seed(0)
        save_tiny_llama(folder := tmp_path / "model")
        if answer:
            (folder / "chat_template.jinja").write_text(TEMPLATE.replace("ANSWER", answer))
        return str(folder)

    return model


@pytest.fixture
def write(tmp_path):
    def write(records, name="chat.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return write


def learnt(batches):
    """Each sequence, and the part of it that the loss counts."""
    batch = batches.fetch(torch.arange(batches.count))
    decode = tiny_tokenizer().decode
    return [
        (decode(ids).replace("<end>", "$").rstrip("$"), decode(labels[labels != -100]).replace("<end>", "$"))
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (ANSWER, [("[u]a[a]b$[u]c[a]d", "b$d$")]),
        (MARKED, [("[u]a[a]b$;[u]c[a]d$;", "b$d$")]),
        ("{{ '?' if loop.last else '' }}" + ANSWER, [("[u]a[a]b$[u]c[a]?d", "?d$"), ("[u]a[a]?b", "?b$")]),
        (None, [("User:\na\n\nAssistant:\nb$User:\nc\n\nAssistant:\nd", "b$d$")]),
    ],
    ids=["plain", "marked", "rewrites earlier turns", "no template"],
)
def test_every_answer_is_learnt_and_nothing_else(model, write, answer, expected):
    train = token_text(model(answer), write([{"messages": turns(*"abcd")}], "chat.txt"))["train"]
    assert (learnt(train), train.fitted) == (expected, {"chat": True})


@pytest.mark.parametrize("spell", [json.dumps, str])
def test_messages_in_a_csv_file_are_not_learnt_as_text(model, tmp_path, spell):
    with (tmp_path / "chat.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], [spell(turns("a")), spell(turns("a", "b")[1:])]])
    assert learnt(token_text(model(), tmp_path / "chat.csv")["train"]) == [("[u]a[a]b", "b$")]


def test_cut_rows_are_counted_and_a_repeated_row_stays_on_one_side(model, write, caplog):
    pairs = [("ab", "c"), ("ab", "cdefgh"), ("a long prompt", "x"), ("ab", "c")]
    path = write([{"prompt": prompt, "completion": completion} for prompt, completion in pairs])
    data = token_text(model(), path, context=6)
    assert (learnt(data["train"]), learnt(data["val"])) == ([("abc", "c$")] * 2, [("abcdef", "cdef")])
    assert "8 of 14 tokens count" in caplog.text and "2 rows were cut" in caplog.text
    assert "1 have no answer left" in caplog.text and "line 3" in caplog.text


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"instruction": "a", "output": "b"}, "line 2 has 'instruction', 'output', but a record needs"),
        ({"prompt": "a", "text": "b"}, "line 2 has 'prompt', 'text'"),
        ({"messages": turns("a")}, "line 2 needs .* 'assistant'"),
        ({"messages": turns("a", " ")}, "Message 2 of .* line 2 is an empty answer"),
        ({"messages": [{"from": "human", "value": "a"}]}, "Message 1 of .* line 2 needs a role"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "line 2 .* Did you mean 'assistant'"),
        (["a", "b"], "line 2 is not one JSON object"),
    ],
)
def test_another_shape_is_refused_with_its_line(model, write, record, said):
    with pytest.raises(PrectrainError, match=said):
        token_text(model(), write([{"text": "fine"}, record]))


SHAPES = {
    "messages": lambda prompt, answer: {"messages": turns(prompt, answer, "more", answer)},
    "turns": lambda prompt, answer: {"prompt": turns(prompt), "completion": turns(prompt, answer)[1:]},
    "strings": lambda prompt, answer: {"prompt": prompt, "completion": answer},
    "text": lambda prompt, answer: {"text": f"{prompt} {answer}"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_training_agrees_with_trl(model, write, tmp_path, shape):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    folder, records = model(MARKED), [SHAPES[shape](*pair) for pair in PAIRS]
    settings = SFTConfig(
        tmp_path / "trl",
        max_steps=3,
        per_device_train_batch_size=len(records),
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_length=40,
        assistant_only_loss=shape == "messages",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    theirs = SFTTrainer(folder, settings, train_dataset=Dataset.from_list(records))
    theirs.train()
    expected = [row["loss"] for row in theirs.state.log_history if "loss" in row]

    batches = token_text(folder, write(records), len(records), context=40, val_fraction=0)["train"]
    network = AutoModelForCausalLM.from_pretrained(folder, use_cache=False).train()
    ours = Trainer(network, optimizer=torch.optim.SGD(network.parameters(), 0.1), device="cpu")
    assert [row["train/loss"] for row in ours.fit(batches, epochs=3)] == pytest.approx(expected, abs=1e-4)


def test_prompts_are_tokenized_as_in_training(model, write, tmp_path):
    folder = model()

    def read(**options):
        prompts = read_prompts(load_tokenizer(folder), batch_size=1, **options)
        return [tiny_tokenizer().decode(batch["input_ids"][0]) for batch in prompts], prompts.rows

    assert read(prompt="a") == (["a"], [{"prompt": "a"}])
    (tmp_path / "prompts.txt").write_text("a\n\nb, c\n")
    assert read(path=tmp_path / "prompts.txt", chat=True)[0] == ["[u]a[a]", "[u]b, c[a]"]
    texts, rows = read(path=write([{"id": 7, "messages": turns(*"abcd")}, {"prompt": ""}]))
    assert (texts, [row["id"] for row in rows]) == (["[u]a[a]b<end>[u]c[a]", "<end>"], [7, None])
