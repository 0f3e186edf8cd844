import cProfile
import json
import pstats
import re
from html.parser import HTMLParser

import pytest

from prectrain.analysis import report
from prectrain.analysis.report import write_report
from prectrain.analysis.sweep import compare, read_runs
from prectrain.base.errors import PrectrainError
from prectrain.precision.policy import PrecisionPolicy


@pytest.fixture
def add(tmp_path):
    def add(precision, *scores, settings=None, options=None, **more):
        for seed, score in enumerate(scores):
            row = {"step": 10, "val/accuracy": score, "val/loss": 1.0, "loss_scale": 1024.0}
            summary = {
                "precision": precision,
                "policy": PrecisionPolicy(precision, **options or {}).to_dict(),
                "seed": seed,
                "settings": {"seed": seed, "optimizer.lr": 0.1, **(settings or {})},
                "metrics": row,
                "history": [row],
                **more,
            }
            folder = tmp_path / f"{len(list(tmp_path.iterdir())):02}"
            folder.mkdir()
            (folder / "summary.json").write_text(json.dumps(summary))

    return add


def verdicts(folder):
    comparisons = compare(read_runs([folder]))
    return {(each.title, row.policy): each.verdict(row) for each in comparisons for row in each.rows}


def test_a_gap_is_judged_against_the_spread_over_seeds(add, tmp_path):
    add("fp32", 0.90, 0.92, 0.94)
    add("bf16-pure", 0.89, 0.91, 0.93)
    add("bf16-pure", 0.50, 0.52, 0.54, options={"update": "nearest"})
    add("fp16-amp", 0.1)
    add("bf16-amp", 0.9, None)
    # Each standard deviation is 0.02, so the noise is 2 * sqrt(2 * 0.02**2 / 3) = 0.0327.
    assert verdicts(tmp_path) == {
        ("", "fp32"): (None, "baseline"),
        ("", "bf16-pure"): (pytest.approx(-0.01), "within seed noise (±0.033)"),
        ("", "bf16-pure update=nearest"): (pytest.approx(-0.4), "exceeds seed noise (±0.033)"),
        ("", "fp16-amp"): (pytest.approx(-0.82), "cannot tell with one seed"),
        ("", "bf16-amp"): (None, "cannot tell: a run has no finite val/accuracy"),
    }
    assert "0.9200 ± 0.02" in write_report([tmp_path])


def test_runs_that_differ_in_other_keys_are_not_pooled(add, tmp_path):
    add("fp32", 0.9)
    add("bf16-amp", 0.8)
    add("fp32", 0.5, settings={"optimizer.lr": 0.2}, options={"layers": {"fc": "fp16-pure"}})
    add("bf16-amp", 0.4, settings={"optimizer.lr": 0.2})
    found = verdicts(tmp_path)
    assert found["optimizer.lr=0.1", "bf16-amp"][0] == pytest.approx(-0.1)
    assert found["optimizer.lr=0.2", "bf16-amp"] == (None, "no fp32 run to compare with")


def test_a_repeated_seed_is_not_a_second_sample(add, tmp_path):
    for score in (0.7, 0.8):
        add("fp32", 0.9)
        add("bf16-amp", score)
    assert verdicts(tmp_path)["", "bf16-amp"] == (pytest.approx(-0.1), "cannot tell with one seed")


def test_failed_killed_and_unreadable_runs_are_rows(add, tmp_path):
    add("fp16-amp", 0.1, status="failed", error="fc1 overflowed")
    add("fp32", 0.1, status="running")
    add("fp32", 0.1)
    (tmp_path / "02" / "summary.json").write_text('{"prec')
    text = write_report([tmp_path])
    assert re.search(r"00: fp16-amp seed=0 +fc1 overflowed", text)
    assert "did not finish" in text and "unreadable" in text and "baseline" not in text


def test_names_stay_text_and_the_page_loads_nothing(add, tmp_path):
    name = r"<script>alert(1)</script>$\oops$"
    add("fp16-amp", 0.5, options={"layers": {name: "fp32"}}, recipe=name, settings={"data.path": name})
    add("fp32", 0.5, status="failed", error=name)
    write_report([tmp_path])
    tags, links, texts = [], [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for key, value in attributes if key.endswith(("src", "href")))

        def handle_data(self, data):
            texts.append(data)

    Reader().feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "svg" in tags and "script" not in tags and "loss scale" in texts
    assert all(link.startswith("#") for link in links)
    assert sum(name in text for text in texts) >= 5  # title, heading, row, legend and cause


def test_a_wrong_folder_or_metric_is_refused(add, tmp_path):
    with pytest.raises(PrectrainError, match="no summary"):
        write_report([tmp_path])
    add("fp32", 0.9)
    with pytest.raises(PrectrainError, match="Did you mean 'val/loss'"):
        write_report([tmp_path], "val_loss")


def test_trials_are_ranked_by_their_mean_and_in_the_metrics_direction(add, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_curves", lambda comparison: "")
    for rate, scores in {1: (0.5, 0.9), 2: (None, 1.0), 3: (0.8, 0.8)}.items():
        add("fp32", *scores, settings={"optimizer.lr": rate})

    def order(*arguments):
        return re.findall(r"^\d .* optimizer.lr=(\d)", write_report([tmp_path], *arguments), re.MULTILINE)

    assert (order(), order("val/accuracy", "min")) == (["3", "1", "2"], ["1", "3", "2"])
    assert "--mode" in write_report([tmp_path], "step")


@pytest.mark.parametrize("varies", ["settings", "policy"])
def test_the_work_grows_in_step_with_the_trials(add, tmp_path, monkeypatch, varies):
    drawn = []
    monkeypatch.setattr(report, "_curves", lambda comparison: drawn.append(comparison) or "")

    def calls(more):
        for _ in range(more):
            number = len(list(tmp_path.iterdir()))
            differing = {"settings": {"optimizer.lr": number}, "policy": None}[varies]
            add("fp32", number, settings=differing, options=None if differing else {"layers": {str(number): "fp32"}})
        drawn.clear()
        with cProfile.Profile() as profile:
            write_report([tmp_path])
        return pstats.Stats(profile).total_calls

    calls(1)  # compiles the template
    assert calls(99) * 4.4 > calls(300)
    assert len(drawn) <= 12
