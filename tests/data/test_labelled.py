import json

import pytest
import torch
from pretrained import tiny_tokenizer

from prectrain import PrectrainError
from prectrain.data import labelled_text, token_text

ROWS = [("good, really", "pos"), ("NA", "neg"), ("bad film", "neg"), ("good film", "pos")]
CSV = 'text,label\n"good, really",pos\nNA,neg\nbad film,neg\ngood film,pos\n'
LINES = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(name, content, written_as="utf-8", **options):
        (tmp_path / name).write_bytes(content.encode(written_as))
        return labelled_text(tokenizer, tmp_path / name, **{"val_fraction": 0} | options)

    return read


def rows(batches):
    batch = batches.fetch(torch.arange(batches.count))
    texts = tiny_tokenizer().batch_decode(batch["input_ids"], skip_special_tokens=True)
    return [(text, batches.classes[label]) for text, label in zip(texts, batch["labels"], strict=True)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data [1].csv", CSV),
        ("excel.csv", "\ufeffsep=;\r\nMy reviews\r\n\r\nID;Label ; Text\r\n"
            "1;pos;good, really\r\n;;\r\n2;neg;NA\r\n3;NEG.;bad film\r\n4; pos ;good film"),
        ("joined.tsv", "text\tlabel\ngood, really\tpos\nNA\tneg\ntext\tlabel\nbad film\tneg\n\tneg\ngood film\tpos\n"),
        ("a.jsonl", LINES.replace("\n", "\r\n\r\n")),
        ("a.json", json.dumps([{"label": label, "text": text} for text, label in ROWS], indent=1)),
    ],
)  # fmt: skip
def test_tables_as_people_save_them(read, name, content):
    assert rows(read(name, content)["train"]) == ROWS


def test_numbers_as_labels_keep_their_order(read):
    train = read("a.csv", "text,label\na,10\nb,2.0\nc,2\nd,-1\n")["train"]
    assert (train.classes, [label for _, label in rows(train)]) == (["-1", "2", "10"], ["10", "2", "2", "-1"])


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", CSV.replace('"', ""), "row 2 has 3 cells.*double quotes"),
        ("a.csv", CSV + "no label\n", "row 6 has no label"),
        ("a.csv", CSV.replace("label", "labels"), "no column 'label'. Did you mean 'labels'"),
        ("a.csv", "text,label\na,0\nb,#N/A\nc,1\n", "row 3 has the label '#N/A' among numbers"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.jsonl", "", "is empty"),
        ("a.jsonl", LINES + "{'text': 1}\n", "line 5 is not one JSON object"),
        ("a.jsonl", '{"text": ["a"], "label": "x"}\n', "line 1 .* needs a single value"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(read, name, content, said):
    with pytest.raises(PrectrainError, match=said):
        read(name, content)


@pytest.mark.parametrize(("name", "content"), [("a.csv", CSV), ("a.jsonl", LINES)])
def test_another_encoding_is_an_option(read, name, content):
    with pytest.raises(PrectrainError, match=r"data\.encoding"):
        read(name, content, "utf-16")
    assert rows(read(name, content, "utf-16", encoding="utf-16")["train"]) == ROWS


def test_a_repeated_text_is_never_on_both_sides(read):
    content = "text,label\n" + "".join(f"{word} {n % 5},{word}\n" for word in ("good", "bad") for n in range(10))
    data = read("a.csv", content, val_fraction=0.2)
    assert sorted(rows(data["val"])) == [("bad 4", "bad")] * 2 + [("good 4", "good")] * 2
    assert data["train"].count == 16 and not set(rows(data["val"])) & set(rows(data["train"]))


def test_a_validation_file_keeps_the_training_labels(read, tmp_path):
    (tmp_path / "val.csv").write_text("text,label\nfine,Pos\n")
    assert next(iter(read("a.csv", CSV, val=tmp_path / "val.csv")["val"]))["labels"].tolist() == [1]
    (tmp_path / "val.csv").write_text("text,label\nfine,post\n")
    with pytest.raises(PrectrainError, match=r"val\.csv row 2 .* Did you mean 'pos'"):
        read("a.csv", CSV, val=tmp_path / "val.csv")


def test_token_windows_cover_the_text_and_its_end_is_held_out(tokenizer, tmp_path):
    text = "".join(f"line {number:02}\n" for number in range(20))
    (tmp_path / "a.txt").write_text(text, "utf-8-sig", newline="\r\n")
    data = token_text(tokenizer, tmp_path / "a.txt", context=16, val_fraction=0.2)
    train, val = (data[name].fetch(torch.arange(data[name].count)) for name in ("train", "val"))
    assert [tiny_tokenizer().decode(each["labels"].flatten()) for each in (train, val)] == [text[:128], text[128:]]
    with pytest.raises(PrectrainError, match="has 160 tokens"):
        token_text(tokenizer, tmp_path / "a.txt", context=100)
