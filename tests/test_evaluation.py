"""Protocols, folds, cross-validation and paired comparisons."""

import json
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas
import pytest
import soundfile
import torch
import torchaudio
from conftest import TINY_VAP
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, recall_score, roc_auc_score

from spatial_vap import Codebook, InputError, compare_vap, cross_validate, evaluate_vap, load_corpus, vap_settings
from spatial_vap.cli import main
from spatial_vap.core.audio import AudioInfo, audio_info
from spatial_vap.vap.augmentation import with_noise
from spatial_vap.vap.clips import clip_audio
from spatial_vap.vap.ekstedt import task_frames, task_probabilities
from spatial_vap.vap.events import find_events, read_manifest
from spatial_vap.vap.folds import fold_of
from spatial_vap.vap.model import build_model

SAMPLE = load_corpus()
CALL = SAMPLE.splits["test"][0]
CHOICES = {"frontend": "mel", "accelerator": "cpu", "cv_splits": "val+test", "folds": 2}
TINY = TINY_VAP | {"vap.speeds": [1], "vap.max_steps": 2, "vap.validations_per_epoch": 1}


def untrained(setup="role"):
    """A model that, like one of upstream's releases, knows nothing of its training."""
    torch.manual_seed(0)
    return build_model(vap_settings(frontend="mel", setup=setup, overrides=TINY).vap).eval()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=5, max_size=25), st.integers(2, 5))
def test_folds_test_every_call_once_and_keep_speakers_apart(pairs, folds):
    calls = [replace(CALL, id=str(index), speakers=(f"a{a}", f"b{b}")) for index, (a, b) in enumerate(pairs)]
    dealt = [fold_of(replace(SAMPLE, splits={"all": calls}), fold, folds) for fold in range(folds)]
    assert sorted(call.id for one in dealt for call in one.splits["test"]) == sorted(call.id for call in calls)
    assert fold_of(replace(SAMPLE, splits={"all": calls[::-1]}), 0, folds).splits == dealt[0].splits
    for one in dealt:
        assert all(one.splits.values()) and sum(map(len, one.splits.values())) == len(calls)
        voices = [{name for call in split for name in call.speakers} for split in one.splits.values()]
        assert one.split_by == "call" or all(first.isdisjoint(second) for first, second in combinations(voices, 2))


@pytest.mark.parametrize(("fold", "folds", "splits"), [(3, 3, "all"), (0, 1, "all"), (0, 2, "val"), (0, 3, "dev")])
def test_impossible_folds_are_refused(fold, folds, splits):
    with pytest.raises(InputError):
        fold_of(SAMPLE, fold, folds, splits)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
@pytest.mark.parametrize("start", [0.0, 0.07, 2.01, 2.5])
def test_clips_are_upstreams_samples(tmp_path, rate, start):
    loud = np.random.default_rng(0).uniform(-1, 1, (round(12.5 * rate), 2))  # overshoots 1 when resampled
    soundfile.write(path := tmp_path / "call.wav", loud, rate, "FLOAT")
    call, sound = replace(CALL, audio=path, info=audio_info(path)), torch.from_numpy(loud).T

    whole = torchaudio.functional.resample(sound, rate, 16_000).clamp(-1, 1).mean(0, keepdim=True)
    cut = (32767 * whole[:, int(start * 16_000) :][:, :160_000]).round() / 32768
    npy = clip_audio(call, start, 1, "npy")
    assert (npy - cut).abs().max() <= 1 / 32768 and (npy != cut).float().mean() < 0.01

    span = torch.nn.functional.pad(sound, (rate // 10, rate // 10))[:, round(start * rate) :][:, : 102 * rate // 10]
    raw = torchaudio.functional.resample(span, rate, 16_000).clamp(-1, 1)[:, 1600:161_600]
    torch.testing.assert_close(clip_audio(call, start, 2, "raw"), raw.float())


@pytest.mark.parametrize("setup", ["role", "speaker", "speaker_mono"])
def test_a_clips_prediction_is_the_last_frame_of_the_model_on_it(setup):
    model = untrained(setup)
    result = evaluate_vap(model, protocol="clips", split="val+test")
    assert (result.metrics["protocol"], result.metrics["event_rule"]) == ("clips", "upstream")
    assert "test/loss" not in result.metrics
    event = result.predictions[result.predictions["recording"] == CALL.id].iloc[-1]
    start, vad = event["time"] - 10, torch.zeros(1, 2, 250)
    for speaker, words in enumerate(CALL.speech):
        for first, stop in words - start:
            vad[0, speaker, max(round(first * 25), 0) : max(round(stop * 25), 0)] = 1
    audio = clip_audio(CALL, start, model.channels, "npy" if setup == "role" else "raw")
    expected = model.codebook.p_shift(model(audio[None], vad)[0, -1], int(event["prev_spk"]))
    assert event["p_shift"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_model_with_no_training_facts_has_a_loss_but_no_prior():
    metrics = evaluate_vap(untrained()).metrics
    assert metrics["event_rule"] == "upstream" and "test/loss" in metrics
    assert not {"test/prior_loss", "test/loss_ratio", "recordings_trained_on"} & metrics.keys()


@pytest.mark.parametrize("protocol", ["one_pass", "clips"])
def test_a_corpus_own_manifest_decides_the_events(tmp_path, capsys, protocol):
    name, manifest = Path(CALL.id).name, tmp_path / "test_events.txt"
    manifest.write_bytes(
        f"# events\r\np1\t064  {name} 12.00 12.50 0 1 silent short shift\r\n\r\n"
        f"p1 064 {name} 14.50 15.00 1 1 ACTIVE LONG HOLD\r\np1 064 gone 12.00 12.50 0 1 SILENT SHORT SHIFT\r\n".encode()
    )
    corpus = replace(SAMPLE, event_manifests={"test": manifest})
    result = evaluate_vap(untrained(), corpus, protocol=protocol)
    assert result.predictions[["time", "label"]].values.tolist() == [[12.1, "SHIFT"], [14.9, "HOLD"]]
    assert result.metrics["event_manifests"] == manifest.name and "Leaving out 1 of the 3" in capsys.readouterr().err
    assert len(evaluate_vap(untrained(), corpus, protocol=protocol, event_rule="loose").predictions) > 50


def test_the_test_after_training_takes_the_manifests_events_too(train_tiny, calls, tmp_path, monkeypatch):
    manifest = tmp_path / "test_events.txt"
    manifest.write_text("p1 064 test 12.00 12.50 0 1 SILENT SHORT SHIFT\n")
    corpus = replace(load_corpus(calls), event_manifests={"test": manifest})
    monkeypatch.setattr("spatial_vap.vap.training.load_corpus", lambda folder: corpus)
    run = train_tiny(event_rule="upstream")
    assert run.metrics["event_manifests"] == manifest.name
    assert len((run.path / "predictions.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("p1 064 x 12,00 12,50 0 1 SILENT SHORT SHIFT", "line 2.*decimal points"),
        ("p1 064 x 12 13 0 1 SILENT LONG SHIFT", "None of the events"),
    ],
)
def test_bad_manifests_are_refused(tmp_path, line, message):
    (manifest := tmp_path / "events.txt").write_text(f"\n{line}\n")
    with pytest.raises(InputError, match=message):
        read_manifest(manifest, [CALL])


def regions(first, second):
    speech = tuple(np.array(spans, float).reshape(-1, 2) for spans in (first, second))
    frames = task_frames(replace(CALL, speech=speech, info=AudioInfo(80_000, 2, 8000)))
    spans = frames.groupby(["task", "positive", "speaker", "start"])["time"].max().reset_index()
    return {tuple(row) for row in spans.values if row[0] != "bp" or row[1]}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([0, 4], [4.3, 6], {("hs", True, 1, 4, 4.3), ("sp", True, 1, 3.5, 4), ("ls", True, 1, 4.3, 4.5)}),
        ([0, 4], [4.2, 6], set()),  # too short a silence
        ([0, 2], [2.5, 6], set()),  # too early
        ([0, 4], [3.9, 6], set()),  # an overlap
        ([0, 3.6, 3.7, 4, 5, 7], [], {("hs", False, 1, 4, 5)}),  # the last run is too short to predict from
        ([0, 8], [4, 4.6], {("ls", False, 1, 4, 4.6), ("bp", True, 1, 3.5, 4)}),
        ([0, 8], [4, 5.2], set()),  # too long for a backchannel
        ([], [], set()),
    ],
)
def test_ekstedts_regions(first, second, expected):
    assert regions(first, second) == expected


def test_ekstedts_readouts_ask_about_the_right_speaker():
    book = Codebook("speaker_based")
    frames = pandas.DataFrame({"task": ["hs", "sp", "ls", "bp"], "speaker": 1})
    certain = 50.0 * torch.nn.functional.one_hot(torch.tensor([0b0011_1000] * 4), 256)  # a brief word from speaker 1
    np.testing.assert_allclose(task_probabilities(book, certain, frames), [1, 0, 0, 1], atol=1e-6)
    np.testing.assert_allclose(task_probabilities(book, certain, frames.assign(speaker=0)), [0, 1, 1, 0], atol=1e-6)


@pytest.mark.parametrize("setup", ["role", "speaker"])
def test_ekstedts_scores_are_scikit_learns(tmp_path, setup):
    result = evaluate_vap(untrained(setup), split="all", protocol="ekstedt", out=tmp_path)
    assert result.metrics["protocol"] == "ekstedt" and result.predictions["task"].nunique() == 4
    for task, rows in result.predictions.groupby("task"):
        truth, guess = rows["positive"], rows["p"] > 0.5
        found = [result.metrics[f"test/{task}/{name}"] for name in ("f1_weighted", "acc_positive", "auc")]
        expected = [
            f1_score(truth, guess, average="weighted"),
            recall_score(truth, guess),
            roc_auc_score(truth, rows["p"]),
        ]
        assert found == pytest.approx(expected)
    assert compare_vap(tmp_path, result).metrics["test/bp/f1_weighted/difference_high"] == 0


@pytest.mark.parametrize("protocol", ["one_pass", "clips", "ekstedt"])
def test_calls_with_no_events_are_scored_without_them(protocol):
    quiet = replace(SAMPLE, splits={"test": [replace(CALL, speech=(np.array([[0.0, 1.0]]), np.zeros((0, 2))))]})
    result = evaluate_vap(untrained(), quiet, protocol=protocol)
    assert result.predictions.empty and not any(name.endswith("auc") for name in result.metrics)
    with pytest.raises(InputError, match="no events"):
        compare_vap(result, result)


@pytest.mark.parametrize(
    "options", [{"source": "raw"}, {"protocol": "ekstedt", "event_rule": "loose"}, {"protocol": "clip"}]
)
def test_options_of_another_protocol_are_refused(options):
    with pytest.raises(InputError, match="protocol"):
        evaluate_vap(untrained(), **options)


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    return cross_validate("tiny", seeds=[1, 2], runs=tmp_path_factory.mktemp("runs"), overrides=TINY, **CHOICES)


def test_cross_validation_averages_each_seeds_pooled_folds(validated):
    events = pandas.concat(
        pandas.read_json(run.path / "predictions.jsonl", lines=True).assign(seed=run.settings["seed"])
        for run in validated.runs
    )
    aucs = [roc_auc_score(rows["label"] == "SHIFT", rows["p_shift"]) for _, rows in events.groupby("seed")]
    metrics = validated.metrics
    assert (metrics["test/all/auc"], metrics["test/all/auc_sd"]) == pytest.approx((np.mean(aucs), np.std(aucs, ddof=1)))
    assert metrics["test/all/events"] == sum(
        len(find_events(call, "loose")) for name in ("val", "test") for call in SAMPLE.splits[name]
    )
    assert (metrics["protocol"], metrics["seeds"], metrics["folds"]) == ("one_pass", [1, 2], 2)


def test_cross_validation_resumes_and_refuses_another_experiment(validated):
    same = CHOICES | {"runs": validated.path.parent, "overrides": TINY, "seeds": [1, 2]}
    written = {path: path.stat().st_mtime_ns for path in validated.path.rglob("*.ckpt")}
    cross_validate("tiny", **same)
    for change, message in [
        ({"seeds": [0, 1, 2], "pos_encoding": "none"}, "different experiment"),
        ({"seeds": [3]}, "Include them"),
        ({"fold": 0}, "sets each run's fold"),
    ]:
        with pytest.raises(InputError, match=message):
            cross_validate("tiny", **same | change)
    with pytest.raises(InputError, match="not a cross-validation"):
        cross_validate(validated.runs[0].path.name, **same | {"runs": validated.path})
    assert written == {path: path.stat().st_mtime_ns for path in validated.path.rglob("*.ckpt")}


def test_folds_are_scored_on_their_held_out_calls_even_if_those_are_changed(validated, calls):
    run = validated.runs[1]
    metrics = evaluate_vap(run).metrics
    assert (metrics["split"], metrics["recordings_trained_on"]) == ("fold 1", 0)
    assert metrics["test/loss"] == pytest.approx(run.metrics["test/loss"])
    assert evaluate_vap(run, calls).metrics["split"] == "test"

    noisy = replace(
        SAMPLE, splits={name: [with_noise(call, 0) for call in split] for name, split in SAMPLE.splits.items()}
    )
    difference = compare_vap(validated, evaluate_vap(validated, noisy)).metrics
    assert difference["test/loss/a"] == pytest.approx(validated.metrics["test/loss"])
    assert difference["test/loss/difference"] != 0
    with pytest.raises(InputError, match="held out"):
        evaluate_vap(validated, split="test")


def test_only_like_is_compared_with_like():
    role, speaker = (evaluate_vap(untrained(setup)) for setup in ("role", "speaker"))
    metrics = compare_vap(role, speaker).metrics
    assert metrics["test/all/auc/difference"] == pytest.approx(
        speaker.metrics["test/all/auc"] - role.metrics["test/all/auc"]
    )
    assert "test/loss/difference" not in metrics
    with pytest.raises(InputError, match="not scored on the same events"):
        compare_vap(role, evaluate_vap(untrained(), event_rule="loose"))


def test_the_commands(validated, tmp_path, capsys):
    def run(*arguments, code=0):
        assert main(["vap", *map(str, arguments)]) == code
        return capsys.readouterr().out

    options = [f"--{name.replace('_', '-')}={value}" for name, value in CHOICES.items()]
    options += [f"--set={key}={json.dumps(value)}" for key, value in TINY.items()]
    assert "Protocol: one_pass" in run("cross-validate", "--name", "other", "--runs", tmp_path, "--seeds", 3, *options)
    assert "test/loss" in run("compare", validated.path, tmp_path / "other")
    assert "Protocol: clips" in run("evaluate", tmp_path / "other", "--protocol", "clips", "--out", tmp_path / "clips")
    run("compare", validated.path, tmp_path / "clips", code=2)
    run("compare", validated.path, tmp_path / "nothing", code=2)
    run("cross-validate", *options, code=2)


def test_ekstedts_answers_do_not_depend_on_the_block(monkeypatch):
    model = untrained("speaker")
    whole = evaluate_vap(model, protocol="ekstedt").predictions
    monkeypatch.setattr("spatial_vap.vap.protocols.BLOCK", 700)
    pandas.testing.assert_frame_equal(evaluate_vap(model, protocol="ekstedt").predictions, whole, atol=1e-4)


def test_results_go_to_the_home_folder_for_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    evaluate_vap(untrained(), out="~/scores")
    assert (tmp_path / "scores/metrics.json").is_file()
