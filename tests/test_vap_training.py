"""Training, evaluating and predicting, as a user would."""

import json
import os
import shutil
import sys
from collections import namedtuple

import numpy as np
import pandas
import pytest
import soundfile
import torch
from conftest import TINY_VAP

from spatial_vap import InputError, evaluate_vap, load_vap, vap_settings
from spatial_vap.cli import main
from spatial_vap.core.files import load_tensors
from spatial_vap.core.runs import open_run
from spatial_vap.vap.training import VapLearner


def weights(run):
    return load_tensors(run.path / "checkpoints" / "last.ckpt")["state_dict"]


@pytest.mark.parametrize(("setup", "frame_hz"), [("role", 12.5), ("speaker", 25), ("speaker_mono", 50)])
def test_a_run_holds_its_results(train_tiny, calls, setup, frame_hz):
    run = train_tiny(setup=setup, frame_hz=frame_hz)
    assert {"format_version", "packages", "git_commit", "seed", "data_fingerprint", "device"} <= run.provenance.keys()
    assert run.history["val/loss"].count() == 3 and list((run.path / "logs").glob("events.*"))
    assert len(pandas.read_json(run.path / "predictions.jsonl", lines=True)) == run.metrics["test/all/events"]
    again = evaluate_vap(run, calls, accelerator="cpu").metrics
    assert again.pop("recordings_trained_on") == 0
    assert evaluate_vap(run, calls / "train").metrics["recordings_trained_on"] == 1
    assert again == pytest.approx({name: run.metrics[name] for name in again})
    assert vap_settings(run.path / "settings.yaml").model_dump(mode="json") == run.settings | {"name": None}


def test_events_are_read_from_the_frames_that_predict_gives(train_tiny, calls):
    run = train_tiny({"vap.precision": "32-true"})
    events, turns = evaluate_vap(run, calls).predictions, load_vap(run).predict(calls / "test" / "test.flac")
    last_ended = np.searchsorted(turns.times, events["time"] + 1e-9, side="right") - 1
    np.testing.assert_allclose(events["p_shift"], turns.p_shift[last_ended], atol=1e-3)


def test_a_killed_run_resumes_exactly(train_tiny, monkeypatch):
    whole = train_tiny(setup="speaker")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def die(self, step):
            if step == 2:
                raise KeyboardInterrupt

        patch.setattr(VapLearner, "after_step", die)
        train_tiny(setup="speaker", name="killed")
    resumed = train_tiny(setup="speaker", name="killed")
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert resumed.metrics == whole.metrics and resumed.history.equals(whole.history)


def test_dividing_the_batch_changes_nothing(train_tiny):
    exact = {"vap.temporal.dropout": 0, "vap.feature_dropout": 0, "vap.precision": "32-true", "vap.batch_size": 6}
    one = train_tiny(exact, setup="speaker")
    two = train_tiny(exact | {"vap.batch_size": 3, "vap.accumulate_grad_batches": 2}, setup="speaker", devices=2)
    pandas.testing.assert_frame_equal(one.history, two.history, atol=1e-4)
    assert two.metrics["test/loss"] == pytest.approx(one.metrics["test/loss"], abs=1e-4)


def test_without_the_cache_nothing_is_stored_and_the_loss_is_close(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SPATIAL_VAP_CACHE", str(tmp_path / "cache"))
    fresh = train_tiny(cache="off")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    np.testing.assert_allclose(fresh.history["train/loss"], train_tiny().history["train/loss"], atol=0.02)


def test_the_cache_follows_content_and_repairs_itself(train_tiny, calls, tmp_path, monkeypatch):
    monkeypatch.setenv("SPATIAL_VAP_CACHE", str(tmp_path / "cache"))
    run = train_tiny(name="first")
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        os.truncate(entry, 500)
    assert evaluate_vap(run, calls, accelerator="cpu").metrics["test/loss"] == run.metrics["test/loss"]

    audio = calls / "test" / "test.flac"
    soundfile.write(audio, soundfile.read(audio)[0][::-1], 8000)
    assert evaluate_vap(run, calls, accelerator="cpu").metrics["test/loss"] != run.metrics["test/loss"]
    with pytest.raises(InputError, match="data or pretrained weights have changed"):
        train_tiny(name="first")


def test_a_name_is_one_experiment(train_tiny, calls, tmp_path):
    run = train_tiny(name="first")
    stamps = {path: path.stat().st_mtime_ns for path in run.path.rglob("*.*") if path.name != ".lock"}
    assert train_tiny(name="first", corpus=shutil.copytree(calls, tmp_path / "moved")) == run
    with pytest.raises(InputError, match="vap.lr was 0.002, now 0.1"):
        train_tiny({"vap.lr": 0.1}, name="first")
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in stamps.items())
    with (
        open_run(vap_settings(name="busy", runs=tmp_path / "runs"), "vap", "", "cpu"),
        pytest.raises(InputError, match="Another job"),
    ):
        train_tiny(name="busy")


def rewrite(calls, change, subtype=None):
    audio = calls / "train" / "train.flac"
    samples, rate = soundfile.read(audio)
    audio.unlink()
    soundfile.write(audio.with_suffix(".wav"), change(samples), rate, subtype)


def spoil(samples):
    samples[-5] = np.nan
    return samples


DAMAGE = {
    "train.wav is mono": (lambda calls: rewrite(calls, lambda x: x[:, 0]), {"setup": "speaker"}),
    "train.wav is empty": (lambda calls: rewrite(calls, lambda x: x[:0]), {}),
    "train.wav has samples that are not finite": (lambda calls: rewrite(calls, spoil, "FLOAT"), {}),
    "train.wav has samples that are not": (lambda calls: rewrite(calls, spoil, "FLOAT"), {"cache": False}),
    "past the end of train.wav": (lambda calls: rewrite(calls, lambda x: x[:80_000]), {}),
    "Cannot read .*val.flac": (lambda calls: os.truncate(calls / "val" / "val.flac", 100_000), {}),
    "same recording as": (
        lambda calls: [shutil.copy(path, calls / "train") for path in (calls / "test").iterdir()],
        {},
    ),
    "Give that folder": (
        lambda calls: [shutil.move(calls / split, calls / "v1" / split) for split in ("train", "val", "test")],
        {},
    ),
    "Did you mean seed": (None, {"sed": 1}),
    "Did you mean speaker": (None, {"setup": "speakers"}),
    "Did you mean max_steps": (None, {"overrides": {"vap.max_step": 1}}),
    "25 Hz but the codebook at 50": (None, {"overrides": {"vap.projection_window.frame_hz": 50}}),
    "shorter than a segment": (None, {"overrides": {"vap.segment_sec": 500}}),
    "Choose a vap.batch_size": (None, {"overrides": {"vap.batch_size": 5000}}),
    "plain folder name": (None, {"name": "../escape"}),
    "neither a file nor a preset": (None, {"config": "smaple"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_input_stops_before_training(train_tiny, calls, tmp_path, message):
    damage, choices = DAMAGE[message]
    if damage:
        damage(calls)
    with pytest.raises(InputError, match=message):
        train_tiny(**choices)
    assert not list((tmp_path / "runs").glob("*"))


def test_a_full_disk_is_refused_first(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SPATIAL_VAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match="cache=off"):
        train_tiny()


@pytest.mark.parametrize(("suffix", "rate", "cache"), [(".ogg", 22_050, True), (".aiff", 11_025, False)])
def test_any_rate_and_format(train_tiny, calls, suffix, rate, cache):
    from scipy.signal import resample_poly

    clean = train_tiny().history["train/loss"]
    audio = calls / "train" / "train.flac"
    with soundfile.SoundFile(audio.with_suffix(suffix), "w", rate, 2) as file:
        for block in np.array_split(resample_poly(soundfile.read(audio)[0], rate, 8000), 100):
            file.write(block)
    audio.unlink()
    np.testing.assert_allclose(train_tiny(cache=cache).history["train/loss"], clean, atol=0.2)


PLUG_IN = """
from spatial_vap import Frontend

class Loudness(Frontend):
    def __init__(self, frame_hz=None, precision="fp32"):
        super().__init__(4, frame_hz or 25, precision)

    def encode_block(self, audio, state):
        return (audio.unflatten(1, (-1, 4, self.hop // 4)).square().mean(-1) + 1e-8).log()
"""


def test_a_plug_in_trains_but_a_checkpoint_cannot_import_it(train_tiny, tmp_path, monkeypatch):
    (tmp_path / "my_frontend.py").write_text(PLUG_IN)
    monkeypatch.chdir(tmp_path)
    run = train_tiny(frontend="my_frontend:Loudness")
    assert load_vap(run).audio_encoder.width == 4
    del sys.modules["my_frontend"]
    with pytest.raises(InputError, match="If you trust"):
        load_vap(run)
    assert "my_frontend" not in sys.modules
    assert load_vap(run, frontend="my_frontend:Loudness").audio_encoder.width == 4


def test_an_edited_frontend_gets_a_new_cache(train_tiny, monkeypatch):
    from spatial_vap.vap.mel import Mel

    before, encode = train_tiny().history, Mel.encode_block
    monkeypatch.setattr(Mel, "encode_block", lambda *arguments: encode(*arguments).flip(-1))
    assert not train_tiny().history.equals(before)


def test_a_plug_in_with_unfrozen_weights_is_refused(train_tiny, tmp_path, monkeypatch):
    source = PLUG_IN.replace("precision)\n", "precision)\n        self.mix = torch.nn.Linear(4, 4)\n").replace(
        "return (", "return self.mix("
    )
    (tmp_path / "unfrozen.py").write_text("import torch\n" + source.replace(".log()", ""))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="not frozen"):
        train_tiny(frontend="unfrozen:Loudness")


def test_a_truncated_mp3_is_refused(train_tiny, calls):
    audio = calls / "val" / "val.flac"
    soundfile.write(audio.with_suffix(".mp3"), soundfile.read(audio)[0], 8000)
    audio.unlink()
    os.truncate(audio.with_suffix(".mp3"), audio.with_suffix(".mp3").stat().st_size // 2)
    with pytest.raises(InputError, match="val.mp3 ends"):
        train_tiny()


def test_the_command_line(calls, tmp_path, capsys, monkeypatch):
    def run(*arguments):
        code = main(["vap", *map(str, arguments), "--json"])
        output = capsys.readouterr()
        return json.loads(output.out) if code == 0 else (code, output.out, output.err)

    monkeypatch.chdir(tmp_path)
    tiny = [f"--set={key}={json.dumps(value)}" for key, value in TINY_VAP.items()]
    trained = run("train", "--frontend", "mel", "--corpus", calls, "--name", "first", *tiny)
    assert trained["path"] == os.path.join("runs", "first")
    unsplit = run("evaluate", trained["path"], "--corpus", calls / "test")
    assert unsplit["test/loss"] == trained["metrics"]["test/loss"] and "probe/all/bacc" not in unsplit
    audio = calls / "test" / "test.flac"
    assert run("predict", trained["path"], audio, "--out", "turns.csv") == {"files": ["turns.csv"]}
    pandas.testing.assert_frame_equal(
        pandas.read_csv("turns.csv"), load_vap("runs/first").predict(audio).to_frame(), check_dtype=False, atol=1e-3
    )
    code, out, err = run("predict", trained["path"], "absent.wav", "--out", "tables")
    assert (code, out) == (2, "") and "absent.wav" in err and "Traceback" not in err
