"""What earlier releases stored still opens and predicts the same, and what later ones store is refused."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import spatial_vap as sv
from spatial_vap import InputError, Run
from spatial_vap.core.files import load_tensors, read_json, write_json
from spatial_vap.core.runs import write_versioned
from spatial_vap.spatial.dataset import read_clips
from spatial_vap.spatial.qa_data import read_questions
from spatial_vap.vap.comparison import load_evaluation, read_rows
from spatial_vap.vap.exporting import export_release

STORED = Path(__file__).with_name("stored")
MAKE = runpy.run_path(str(STORED / "make.py"))


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    MAKE["copy_calls"](Path("calls"))


def generate():
    return sv.generate_predictions("qa", max_new_tokens=6, accelerator="cpu", precision="32-true")[0]


@pytest.mark.parametrize(("run", "predict"), [("vap", "turns"), ("room", "turns"), ("encoder", "tokens")])
def test_a_stored_model_predicts_the_same(run, predict):
    np.testing.assert_allclose(MAKE[predict](run), read_json(Path(f"{run}.expected.json")), atol=1e-3)


@pytest.mark.parametrize("run", ["vap", "room", "folds"])
def test_stored_turn_taking_results_are_found_again(run):
    stored, again = load_evaluation(run), sv.evaluate_vap(run, "calls", accelerator="cpu")
    assert again.metrics["test/loss"] == pytest.approx(stored.metrics["test/loss"], rel=1e-3)
    assert len(stored.predictions)
    np.testing.assert_allclose(again.predictions["p_shift"], stored.predictions["p_shift"], atol=1e-3)


def test_a_stored_qa_run_gives_its_answers():
    stored = read_rows(Path("qa/stage2_encoder_lora/evaluation/test/best/predictions.jsonl"))["prediction"].tolist()
    assert all(stored) and read_rows(generate())["prediction"].tolist() == stored


def test_a_stored_dataset_is_read():
    questions = read_json(Path("scenes/manifest.json"))["questions"]
    for split, scenes in {"train": 2, "valid": 1, "test": 1}.items():
        assert len(read_clips(Path("scenes"), split)) == scenes
        assert len(read_questions(Path("scenes"), split, 20)) == sum(questions[split].values()) > 0


@pytest.mark.parametrize(
    ("run", "train"), [("vap", "train_vap"), ("encoder", "train_spatial_encoder"), ("qa", "train_spatial_qa")]
)
def test_a_stored_run_is_the_same_experiment_today(run, train):
    before = Run(Path(run)).metrics
    assert getattr(sv, train)(config=f"{run}/settings.yaml", name=run).metrics == before


def test_a_stored_run_resumes():
    before = Run(Path("vap")).metrics
    Path("vap/metrics.json").unlink()
    assert sv.train_vap(config="vap/settings.yaml", name="vap").metrics["test/loss"] == pytest.approx(
        before["test/loss"], rel=1e-3
    )


def test_stored_runs_are_compared():
    table = sv.compare(["vap", "folds", "room"]).to_csv()
    assert all(name in table for name in ("vap", "folds", "room"))


def test_the_stored_files_are_small_and_name_no_machine():
    files = [path for path in STORED.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert sum(path.stat().st_size for path in files) < 1_500_000
    assert not [
        path for path in files for top in (b"/tmp/", b"/home/", b"/root/", b"/work/") if top in path.read_bytes()
    ]


def saved_model():
    sv.load_spatial_qa("qa", accelerator="cpu").save_pretrained("saved")


def thresholds():
    write_versioned(Path("vap/thresholds.json"), sv.Thresholds().model_dump())


def load_saved_model():
    sv.AudioFlamingo3SpatialForConditionalGeneration.from_pretrained("saved")


# A file, what writes it if it is not stored, and something that reads it.
FORMATS = [
    ("vap/provenance.json", None, lambda: sv.train_vap(config="vap/settings.yaml", name="vap")),
    ("qa/provenance.json", None, lambda: sv.train_spatial_qa(config="qa/settings.yaml", name="qa")),
    ("vap/checkpoints/best.ckpt", None, lambda: sv.load_vap("vap")),
    (
        "vap/checkpoints/last.ckpt",
        Path("vap/metrics.json").unlink,
        lambda: sv.train_vap(config="vap/settings.yaml", name="vap"),
    ),
    ("encoder/checkpoints/best.ckpt", None, lambda: sv.SpatialEncoder.from_checkpoint("encoder")),
    ("qa/stage2_encoder_lora/checkpoints/best_trainable.pt", None, lambda: sv.load_spatial_qa("qa")),
    ("folds/metrics.json", None, lambda: load_evaluation("folds")),
    ("folds/fold_runs.json", None, lambda: sv.evaluate_vap("folds")),
    ("vap/thresholds.json", thresholds, lambda: sv.load_thresholds("vap")),
    ("scenes/manifest.json", None, lambda: read_clips(Path("scenes"), "test")),
    ("scenes/manifest.json", None, generate),
    ("qa/stage2_encoder_lora/bench/test/best/generation.json", generate, generate),
    ("export/provenance.json", lambda: export_release(sv.load_vap("vap"), "export"), lambda: sv.load_vap("export")),
    ("saved/config.json", saved_model, load_saved_model),
]


@pytest.mark.parametrize(("name", "write", "read"), FORMATS, ids=[name for name, _, _ in FORMATS])
def test_a_later_format_is_refused(name, write, read):
    if write:
        write()
    if (path := Path(name)).suffix == ".json":
        text = json.dumps(read_json(path))
        later = text.replace('"format_version": 1', '"format_version": 2')
        assert later != text
        write_json(path, json.loads(later))
    else:
        assert (checkpoint := load_tensors(path))["format_version"] == 1
        torch.save(checkpoint | {"format_version": 2}, path)
    with pytest.raises(InputError, match=r"format version 2; this release reads 1\. Upgrade"):
        read()
