import json
from functools import partial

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
        ("commas.csv", CSV.replace("pos\n", "pos,\n").replace("neg\n", "neg,,\n")),
        ("title.csv", '"My\nreviews"\n' + CSV.replace("label\n", 'label,"more\nnotes"\n')),
        ("records.txt", LINES),
        ("typed.csv", 'label,text\npos, "good, really"\nneg, NA\nneg, bad film\npos, good film\n'),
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
        ("a.csv", 'text,label,id\n"Best film,0,a\nok,1,b\nthe 12",0,c\nd,0,d\ne,1,e', "row 2 .* swallows the 2 rows"),
        ("a.csv", CSV + '"never closed,pos\nlast,neg\n', "row 6 opens a quotation"),
        ("a.csv", "text,label,note\na,pos,\nb, really,neg,\n", "row 3 has 4 cells"),
        ("a.csv", "text,label,label\na,0,1\n", "several columns named 'label'"),
        ("a.csv", "text,label\na,news\nb,news;sport\nc,sport\n", "data.problem=multi_label"),
        ("a.csv", "text,label\na,0.5\nb,1.25\nc,3.5\nd,4 kg\n", "row 5 has '4 kg' .* needs a number"),
        ("a.csv", "text;label\na;0,5\nb;1,25\nc;1.003,5\n", "row 2 has '0,5' .* with a decimal point"),
        ("a.xlsx", CSV, "no readable Excel workbook"),
        ("a.parquet", CSV, "no readable Parquet file"),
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


@pytest.mark.parametrize("closing", ['the 12" pizza', 'a pizza of 12"', "no quote"])
def test_a_stray_quote_in_a_tsv_file_is_text(read, closing):
    expected = [('"Best film, says the poster', "0"), ("plain", "1"), (closing, "0"), ("last", "1")]
    content = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in expected)
    assert rows(read("a.tsv", content)["train"]) == expected


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_what_pandas_writes_is_read_whole(tokenizer, tmp_path, suffix):
    import pandas

    texts = ["roses, red\nviolets, blue\nsugar, sweet", 'say "hi"', "tab\there", "word " * 6000 + "end"]
    if suffix == "csv":
        texts[-1] *= 5  # past the csv module's own limit
    frame, path = pandas.DataFrame({"text": texts, "label": [0, 1, 0, 1]}), tmp_path / f"a.{suffix}"
    writers = {"csv": frame.to_csv, "tsv": partial(frame.to_csv, sep="\t"), "xlsx": frame.to_excel}
    writers.get(suffix, frame.to_parquet)(path)
    train = labelled_text(tokenizer, path, val_fraction=0)["train"]
    assert [row["text"] for row in train.rows] == texts
    assert train.fetch(torch.arange(4))["labels"].tolist() == [0, 1, 0, 1]


def test_a_workbook_is_read_from_the_one_sheet_with_the_columns(tokenizer, tmp_path):
    from openpyxl import Workbook

    book = Workbook()
    book.active.append(["Notes"])
    for count, name in enumerate(("train", "test"), 1):
        sheet = book.create_sheet(name)
        for row in [["My reviews"], [], ["Text", "Label"], *ROWS]:
            sheet.append(row)
        book.save(tmp_path / f"{count}.xlsx")
    assert rows(labelled_text(tokenizer, tmp_path / "1.xlsx", val_fraction=0)["train"]) == ROWS
    with pytest.raises(PrectrainError, match="'train' and 'test'"):
        labelled_text(tokenizer, tmp_path / "2.xlsx")
    with pytest.raises(PrectrainError, match="workbook"):
        labelled_text(tokenizer, (tmp_path / "1.xlsx").rename(tmp_path / "1.csv"))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("Spam Spam spam SPAM. No no iPhone iphone", ["iPhone", "No", "Spam"]),
        ("mW MW kW", ["kW", "MW", "mW"]),
        ("Mb MB mPa MPa a A", ["A", "a", "MB", "Mb", "MPa", "mPa"]),
    ],
)
def test_case_joins_words_and_keeps_symbols_apart(read, labels, classes):
    content = "text,label\n" + "".join(f"t,{label}\n" for label in labels.split())
    assert read("a.csv", content)["train"].classes == classes


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", '{"text":"a","label":["y","x"]}\n{"text":"b","label":[]}\n{"text":"c","label":["y"]}', {}),
        ("a.csv", """text,label\na,"['y', 'x']"\nb,[]\nc,['y']\n""", {}),
        ("a.csv", "text,label\na,y; x\nb,\nc,y\n", {"problem": "multi_label"}),
        ("a.csv", "text,x,y\na,1,TRUE\nb,0,FALSE\nc,0.0,TRUE\n", {"label": ["x", "y"]}),
    ],
)
def test_several_labels_in_a_row(read, name, content, options):
    train = read(name, content, **options)["train"]
    assert (train.classes, train.fitted["problem"]) == (["x", "y"], "multi_label")
    assert train.fetch(torch.arange(3))["labels"].tolist() == [[1, 1], [0, 0], [0, 1]]


def test_measurements_are_regression_and_ratings_are_classes(read):
    def table(labels):
        return "text,label\n" + "".join(f"t{number},{label}\n" for number, label in enumerate(labels))

    train = read("a.csv", table([1.5, 2.5, 3.5, 4.5]))["train"]
    assert train.fitted == {"classes": ["label"], "problem": "regression", "target_scale": [[3, 1.25**0.5]]}
    assert train.fetch(torch.arange(2))["labels"].tolist() == [[1.5], [2.5]]
    assert read("a.csv", table(range(1990, 2020)))["train"].fitted["problem"] == "regression"
    assert len(read("a.csv", table([*range(30)] * 3))["train"].classes) == 30
    assert read("a.csv", table([1, 1.5, 2] * 3))["train"].classes == ["1", "1.5", "2"]
    assert read("a.csv", table([1, 2] * 3), problem="regression")["train"].classes == ["label"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "id,Text\n1, a \n2,\n,\n\n3,b\n\n", [["1", " a "], ["2", ""], ["", ""], ["3", "b"]]),
        ("a.csv", 'text\na, b\n\n""\n', [["a, b"], [""], [""]]),
        ("a.jsonl", '{"text": "a"}\n{"id": 2}\n{"id": 3, "text": null}', [["a", None], [None, 2], [None, 3]]),
    ],
)
def test_predicting_keeps_every_row_and_needs_no_training_file(tokenizer, tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    known = {"fitted": {"classes": ["pos", "neg"]}, "predict_only": True}
    [batches] = labelled_text(tokenizer, "gone.csv", predict=tmp_path / name, batch_size=1, **known).values()
    assert [list(row.values()) for row in batches.rows] == expected
    assert [batch["input_ids"].numel() > 0 for batch in batches] == [True] * len(expected)
    assert batches.classes == ["pos", "neg"]


def test_a_trained_model_decides_the_numbers_of_the_labels(read, tmp_path):
    train = read("a.csv", CSV, fitted={"classes": ["pos", "other", "neg"]})["train"]
    assert train.fetch(torch.arange(4))["labels"].tolist() == [0, 2, 2, 0]
    [val] = read("gone.csv", "", val=tmp_path / "a.csv", fitted=train.fitted, predict_only=True).values()
    assert next(iter(val))["labels"].tolist() == [0, 2, 2, 0]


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


def test_the_share_of_texts_that_are_cut_is_stated(read, caplog):
    read("a.csv", CSV, max_length=8)
    assert "50.0% of the texts are cut" in caplog.text


def test_a_trained_models_targets_keep_their_order_and_kind(read):
    table = "text,a,b\nx,0.5,100\ny,1.5,300\n"
    trained = read("a.csv", table, label=["a", "b"])["train"]
    again = read("a.csv", table, label=["b", "a"], fitted=trained.fitted)["train"]
    assert again.fetch(torch.arange(2))["labels"].tolist() == [[0.5, 100], [1.5, 300]]
    with pytest.raises(PrectrainError, match="learnt a, b"):
        read("a.csv", table, label="a", fitted=trained.fitted)
    with pytest.raises(PrectrainError, match="learnt regression"):
        read("a.csv", table, label=["a", "b"], fitted=trained.fitted, problem="multi_label")
