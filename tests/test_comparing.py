"""`compare`, its exports and figures, and the widget around it."""

import csv
import io
import json
import re
import shutil
import zipfile
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from spatial_vap import InputError, compare, compare_runs, compare_vap, cross_validate
from spatial_vap.core.files import write_json, write_text
from spatial_vap.core.runs import save_results
from spatial_vap.spatial.scoring import score_predictions
from spatial_vap.vap.comparison import Evaluation, pool_folds, score_pools
from spatial_vap.vap.metrics import score_losses
from spatial_vap.views import shared_results
from spatial_vap.views.exports import as_csv, latex_text
from spatial_vap.views.looks import png

AUC = "test/SILENT/auc"
ODD_NAME = "=<img src=x onerror=alert(1)>$\\bad$ & 5%_#"


def start(folder, seed, data="calls", **chosen):
    write_text(folder / "settings.yaml", yaml.safe_dump({"name": folder.name, "seed": seed, **chosen}))
    write_json(
        folder / "provenance.json", {"format_version": 1, "data_fingerprint": data, "started": f"2025-01-1{seed}"}
    )
    write_text(folder / "logs" / "metrics.csv", f"step,train/loss,val/loss\n1,4,\n2,3,{3 + seed}\n3,2,{2 + seed}\n")


def vap_run(folder, skill, seed, calls=12, data="calls", codebook="roles"):
    """A made-up run whose predictions follow the truth by `skill`."""
    start(folder, seed, data, vap={"skill": skill})
    names = [f"call{number:02}" for number in range(calls)]
    truth = np.random.default_rng(0).random(10 * calls) < 0.4
    evidence = skill * (2 * truth - 1) + np.random.default_rng(seed).normal(size=len(truth))
    events = {"recording": np.repeat(names, 10), "time": np.tile(np.arange(10.0), calls), "timing": "SILENT"}
    rows = pd.DataFrame(events | {"label": np.where(truth, "SHIFT", "HOLD"), "p_shift": 1 / (1 + np.exp(-evidence))})
    losses = pd.DataFrame({"recording": names, "frames": 100, "loss": 300 - 100 * skill + np.arange(calls) * seed})
    method = {"protocol": "one_pass", "event_rule": "loose", "codebook": codebook}
    result = Evaluation(method | score_pools(rows) | score_losses(losses), rows, losses)
    result.save(folder)
    return result


@pytest.fixture
def runs(tmp_path):
    for name, skill in (("plain", 0.3), ("wide", 0.6)):
        for seed in (1, 2):
            vap_run(tmp_path / "runs" / f"{name}-seed{seed}", skill, seed)
    return tmp_path / "runs"


def row(comparison, experiment, metric=AUC):
    return comparison.scores.set_index(["experiment", "metric"]).loc[experiment, metric]


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def send(browser, path):
    file = {"name": path.name, "type": "", "size": 1, "content": memoryview(path.read_bytes())}
    browser.upload.value = [file | {"last_modified": datetime.now()}]


@pytest.mark.parametrize("metric", [AUC, "test/all/f1_macro", "test/loss"])
def test_seeds_are_pooled_and_paired_as_in_a_cross_validation(tmp_path, metric):
    a, b = (
        pool_folds({seed: [vap_run(tmp_path / f"{name}{seed}", skill, seed)] for seed in (1, 2, 3)})
        for name, skill in (("a", 0.3), ("b", 0.6))
    )
    found, expected = row(compare(tmp_path), "b", metric), compare_vap(a, b).metrics
    for end in ("", "_low", "_high"):
        assert found[f"mean{end}"] == pytest.approx(b.metrics[f"{metric}{end}"])
        assert found[f"difference{end}"] == pytest.approx(expected[f"{metric}/difference{end}"])
    singly = [json.loads(path.read_text())[metric] for path in tmp_path.glob("b*/metrics.json")]
    assert (found["seeds"], found["baseline"], found["sd"]) == (3, "a", pytest.approx(np.std(singly, ddof=1)))


def test_the_baseline_can_be_a_run_or_an_experiment(runs):
    forward = row(compare(runs), "wide")
    for baseline in ("wide", "wide-seed2"):
        backward = row(compare(runs, baseline), "plain")
        assert backward["difference_high"] == pytest.approx(-forward["difference_low"])


def test_only_like_is_averaged_or_paired_with_like(runs):
    vap_run(runs / "x-again", 0.3, 1)
    vap_run(runs / "x-other-data", 0.3, 3, calls=9, data="others")
    vap_run(runs / "x-other-codebook", 0.4, 1, codebook="speakers")
    found = compare(runs)
    assert [len(one.results) for one in found.experiments] == [2, 2, 1, 1, 1]
    assert pd.isna(row(found, "x-other-data")["difference"]) and "x-other-data" in found.notes[-2]
    assert [row(found, name, "test/loss")["group"] for name in ("plain", "wide", "x-other-codebook")] == ["a", "a", "b"]
    assert row(found, "x-other-codebook")["group"] == "a" != row(found, "x-other-data")["group"]
    assert "(b)" in found.to_latex() and "% Tested on different items" in found.to_latex()
    assert "(b)" in [text.get_text() for text in found.plot().axes[0].texts]
    assert compare([runs / "plain-seed1", runs / "wide-seed1"]).scores["group"].isna().all()
    assert row(found, "x-other-codebook")["baseline"] == "plain"
    assert pd.isna(row(found, "x-other-codebook", "test/loss")["difference"])
    assert list(found.settings().index) == ["vap.skill"]


def test_a_score_on_training_calls_is_noted(runs):
    path = runs / "wide-seed1" / "metrics.json"
    write_json(path, json.loads(path.read_text()) | {"recordings_trained_on": 3})
    assert compare(runs).notes == ["wide was scored on calls that it was trained on."]


def test_unfinished_and_damaged_runs_hide_nothing(runs):
    start(runs / "going", 1, vap={"skill": 1})
    start(runs / "folds" / "seed1-fold0", 1, vap={"skill": 1}, fold=0)
    write_text(runs / "broken" / "metrics.json", "[1]")
    write_text(runs / "report.ipynb", "{}")
    write_text(runs / "wide-seed1" / "predictions.jsonl", '{"recording": 1}')
    found = compare(runs)
    assert pd.isna(row(found, "wide")["mean_low"]) and row(found, "wide")["mean"] > row(found, "plain")["mean"]
    for words in ("broken is left out", "Unfinished, and left out: folds, going", "wide-seed1 has no paired intervals"):
        assert any(words in note for note in found.notes)
    browser = compare_runs(runs)
    browser.chooser.runs.value = ["going"]
    assert browser.view.curves.value and not browser.view.figure.value and "no finished run" in browser.view.notes.text


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"baseline": "plian"}, "Did you mean plain?"),
        ({"metrics": "test/los"}, "Did you mean test/loss?"),
        ({"runs": "nowhere-*"}, "is not a folder"),
        ({"runs": []}, "no finished run"),
    ],
)
def test_wrong_arguments_name_the_fix(runs, choices, words):
    with pytest.raises(InputError, match=re.escape(words)):
        compare(**{"runs": runs} | choices)


def test_a_trained_cross_validation_is_one_experiment(tmp_path):
    tiny = {
        "vap.max_steps": 1,
        "vap.validations_per_epoch": 1,
        "vap.speeds": [1],
        "vap.temporal": {"d_model": 32, "n_layers": 1},
    }
    result = cross_validate("cv", 2, cv_splits="val+test", frontend="mel", runs=tmp_path, overrides=tiny)
    shutil.copytree(result.path, tmp_path / "cv-copy")
    found = compare(tmp_path)
    assert row(found, "cv")["mean_low"] == result.metrics[f"{AUC}_low"]
    assert row(found, "cv-copy", "test/loss")["difference_high"] == 0
    assert len(found.plot_curves().axes[1].lines) == 4


def test_a_trained_encoder_is_scored_again_as_it_scored_itself(encoder_run, tmp_path):
    for seed in (1, 2):
        copy = shutil.copytree(encoder_run.path, tmp_path / f"ear{seed}", ignore=shutil.ignore_patterns("*.ckpt"))
        write_text(copy / "settings.yaml", yaml.safe_dump(encoder_run.settings | {"seed": seed}))
    found = compare(tmp_path)
    for metric in ("test/one_source/within_20", "test/one_source/median_error_deg"):
        for end in ("", "_low", "_high"):
            assert row(found, "ear", metric)[f"mean{end}"] == pytest.approx(encoder_run.metrics[metric + end])
    assert row(found, "ear", "test/F20")["seeds"] == 2 and pd.isna(row(found, "ear", "test/F20")["mean_low"])


def test_answers_to_the_same_questions_are_paired_by_task(tmp_path):
    for rank, wrong in ((8, 12), (16, 4)):
        question = {"task_name": "count_sources", "question": "How many sources?", "answer": "2"}
        lines = [
            json.dumps(
                question | {"pair_id": f"q{n}", "audio_path": f"{n // 2}.wav", "prediction": "3" if n < wrong else "2"}
            )
            for n in range(40)
        ]
        write_text(tmp_path / "said.jsonl", "\n".join(lines))
        scores = score_predictions(predictions_jsonl=tmp_path / "said.jsonl")
        start(tmp_path / f"rank{rank:02}", 1, lora_rank=rank)
        save_results(
            tmp_path / f"rank{rank:02}", scores.metrics("test"), pd.DataFrame(scores.records).assign(set="test")
        )
    vap_run(tmp_path / "turns", 0.3, 1)
    found = compare(tmp_path, metrics=["test/count_sources/score", AUC])
    gain = row(found, "rank16", "test/count_sources/score")
    assert 0 < gain["difference_low"] < gain["difference"] == pytest.approx(0.2)
    assert found.to_latex().count(r"\begin{tabular}") == 2
    with pytest.raises(InputError, match="'vap' or 'qa'"):
        found.plot()


def test_the_figures_show_the_scores_and_the_logs(runs):
    found = compare(runs, metrics=AUC)
    wide, (means, differences) = row(found, "wide"), found.plot().axes
    assert [list(line.get_xdata()) for line in means.lines[2:]] == [
        [wide["mean_low"], wide["mean_high"]],
        [wide["mean"]],
    ]
    assert list(differences.lines[0].get_xdata()) == [wide["difference_low"], wide["difference_high"]]
    assert [line.get_ydata().tolist() for line in found.plot_curves().axes[1].lines] == [[4, 3], [5, 4]] * 2


def test_names_stay_text_everywhere(runs, tmp_path):
    vap_run(runs / ODD_NAME, 0.9, 1)
    found = compare(runs)
    found.to_csv(tmp_path / "out" / "scores.csv")
    saved = pd.read_csv(tmp_path / "out" / "scores.csv")
    assert saved["experiment"][0] == saved["baseline"].iloc[-1] == f"'{ODD_NAME}"
    np.testing.assert_allclose(saved["difference"], found.scores["difference"])
    assert saved["setting:vap.skill"].iloc[-1] == 0.6
    assert r"\$\textbackslash{}bad\$ \& 5\%\_\#" in found.to_latex()
    assert "<img" not in found._repr_html_()
    assert png(found.plot()) and png(found.plot_curves())


@settings(derandomize=True, deadline=None)
@given(st.text(st.sampled_from("=+-@\t\r\n ,\"'\\{}$%&#_^~[*a1é"), min_size=1))
def test_no_text_becomes_a_formula_or_a_command(text):
    (head,), (cell,) = csv.reader(io.StringIO(as_csv(pd.DataFrame({text: [text]})), newline=""))
    assert head == cell and cell in (text, f"'{text}") and not cell.lstrip().startswith(tuple("=+-@"))
    rest = re.sub(r"\\text[a-z]+\{\}|\\texttt\{\\char34\}|\\[&%$#_{}]|\{\}", "", latex_text(text))
    assert not set(rest) & set("\\{}$%&#_^~\r\n")


@pytest.mark.parametrize("inside", ["", "far/", "home/runs/far/", "far\\"])
def test_a_zipped_run_is_paired_with_ours(runs, tmp_path, inside):
    vap_run(tmp_path / "far", 0.9, 1)
    members = {inside + path.name: path.read_bytes() for path in (tmp_path / "far").glob("*.*")}
    browser = compare_runs(runs)
    send(browser, zipped(tmp_path / "far.ZIP", members | {"__MACOSX/far/._metrics.json": b"\0"}))
    assert row(browser.comparison, "uploaded/far")["difference_low"] > 0


def test_wrong_uploads_leave_the_widget_usable(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_results, "_MOST_BYTES", 10_000)
    metrics, browser = (runs / "wide-seed1" / "metrics.json").read_bytes(), compare_runs(runs)
    uploads = [
        ("notes.txt", b"hello", "is not a result"),
        ("empty.json", b"", "is damaged"),
        ("list.json", b"[1, 2]", "is damaged"),
        ("number.json", b"7", "is damaged"),
        ("sound.json", b"\xff\xfe\0", "not UTF-8"),
        ("text.zip", b"hello", "not a zip"),
        ("weights.zip", {"best.ckpt": "x"}, "holds no metrics.json"),
        ("outside.zip", {"../metrics.json": metrics}, "lead outside"),
        ("large.zip", {"metrics.json": " " * 20_000}, "too much"),
        ("tags.zip", {"metrics.json": metrics, "settings.yaml": "a: !!python/name:len"}, "not valid YAML"),
        ("rows.zip", {"metrics.json": metrics, "predictions.jsonl": "[1]"}, "predictions"),
        ("log.zip", {"metrics.json": metrics, "logs/metrics.csv": "a\nb"}, "not a training log"),
    ]
    for name, content, words in uploads:
        zipped(tmp_path / name, content) if isinstance(content, dict) else (tmp_path / name).write_bytes(content)
        send(browser, tmp_path / name)
        assert (
            name in browser.message.text
            and words in browser.message.text
            and "spatial_vap-" not in browser.message.text
        )
    send(browser, runs / "wide-seed1" / "metrics.json")
    assert not browser.message.text and len(browser.comparison.experiments) == 3


def test_looking_again_adds_new_runs_and_keeps_the_choices(runs):
    browser = compare_runs(runs)
    browser.chooser.runs.value, browser.chooser.metrics.value, browser.chooser.baseline.value = (
        ["plain-seed1", "wide-seed1"],
        [AUC],
        "wide-seed1",
    )
    vap_run(runs / "new", 0.9, 1)
    browser.reload()
    assert browser.comparison.scores["experiment"].tolist() == ["wide-seed1", "new", "plain-seed1"]


def test_the_first_run_can_be_trained_from_the_widget(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("spatial_vap.vap.training.train_vap", train_tiny)
    panel = compare_runs(tmp_path / "new")
    panel.children[1].click()
    (path,) = (tmp_path / "new").glob("*/metrics.json")
    assert row(panel.comparison, path.parent.name, "test/loss")["mean"] == json.loads(path.read_text())["test/loss"]


def test_compare_runs_in_jupyterlab(lab, runs, tmp_path):
    name = "<img src=x onerror=alert(1)> $x^2$"
    vap_run(tmp_path / name, 0.9, 1)
    theirs = shutil.make_archive(tmp_path / "theirs", "zip", tmp_path, name)
    write_text(tmp_path / "wrong.zip", "not a zip")
    with lab.open("compare_runs", runs=runs) as notebook:
        page = notebook.page
        differences = page.locator("tr.minus")
        expect(differences).to_contain_text([f"− plain+{row(compare(runs), 'wide')['difference']:.3f}"])
        page.locator(".widget-dropdown select").select_option(label="wide")
        expect(differences).to_contain_text(["− wide−0."])
        notebook.upload("Add metrics.json", tmp_path / "wrong.zip")
        notebook.expect_message("wrong.zip is damaged")
        notebook.upload("Add metrics.json", theirs)
        expect(differences).to_have_count(2)
        expect(page.get_by_role("cell", name=f"uploaded/{name}")).to_have_count(2)
        assert not page.locator(".svap-table img, .svap-table mjx-container").count()
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV").click()
        assert set(pd.read_csv(download.value.path())["baseline"].dropna()) == {"wide"}
