import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas
import pytest
import soundfile
import torch
from conftest import TINY_VAP
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import (
    Codebook,
    InputError,
    Listener,
    Thresholds,
    choose_thresholds,
    cross_validate,
    evaluate_end_of_turn,
    load_corpus,
    load_thresholds,
    load_vap,
    vap_settings,
)
from spatial_vap.cli import main
from spatial_vap.vap import endpointing, trials
from spatial_vap.vap.activity import rasterize
from spatial_vap.vap.features import Features
from spatial_vap.vap.floor import Patience, find_clues, follow_floor
from spatial_vap.vap.model import build_model
from spatial_vap.vap.voicing import Voicing
from spatial_vap.vap.waiting import Trial, choose_patience, overlap_cases


def untrained(setup="role", frame_hz=25):
    torch.manual_seed(0)
    overrides = {"vap.temporal": {"d_model": 32, "n_layers": 1}} if setup == "role" else {}
    return build_model(vap_settings(frontend="mel", setup=setup, frame_hz=frame_hz, overrides=overrides).vap).eval()


@pytest.fixture(scope="module")
def call():
    return load_corpus().splits["val"][0]


@pytest.fixture(scope="module")
def samples(call):
    return call.read(0, 15 * 8000)


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    overrides = TINY_VAP | {"vap.speeds": [1], "vap.max_steps": 2, "vap.validations_per_epoch": 1}
    choices = {"frontend": "mel", "cv_splits": "val+test", "accelerator": "cpu", "overrides": overrides}
    return cross_validate("folds", 2, runs=tmp_path_factory.mktemp("runs"), **choices)


@pytest.fixture(scope="module")
def model_path(folds):
    return str(folds.runs[0].path)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.integers(0, 2**32 - 1),
    st.lists(st.integers(0, 300), max_size=8),
    st.sampled_from(["role_relative", "speaker_based"]),
)
def test_the_floor_ignores_chunking_and_a_turn_ends_only_once_begun(seed, cuts, mode):
    rng, book = np.random.default_rng(seed), Codebook(mode, 12.5)
    voiced, p_future = np.cumsum(rng.random((300, 2)) < 0.08, axis=0) % 2 == 1, rng.dirichlet((1, 1), 300)
    floor, events = follow_floor(find_clues(book, p_future, voiced, {}), Thresholds(), {})
    state = {}
    pieces = zip(np.split(p_future, sorted(cuts)), np.split(voiced, sorted(cuts)), strict=True)
    parts = [follow_floor(find_clues(book, *piece, state), Thresholds(), state) for piece in pieces]
    assert np.concatenate([part[0] for part in parts]).tolist() == floor.tolist()
    assert [event for part in parts for event in part[1]] == events
    for before, event in zip([None, *events], events, strict=False):
        if event.kind != "start_of_turn":
            assert before.kind != "end_of_turn"
            assert (before.speaker == event.speaker) == (event.kind == "end_of_turn")


@pytest.mark.parametrize(
    ("setup", "frame_hz", "channels"), [("role", 50, 1), ("role", 12.5, 2), ("speaker", 25, 2), ("speaker_mono", 25, 2)]
)
def test_chunks_and_refused_chunks_change_nothing(samples, setup, frame_hz, channels):
    model, audio = untrained(setup, frame_hz), samples[:, :channels]
    whole = Listener(model, 8000, Thresholds(), channels).push(audio)
    listener, updates = Listener(model, 8000, Thresholds(), channels), []
    for chunk in np.split(audio, [0, *sorted(np.random.default_rng(0).integers(0, len(audio), 12))]):
        for bad in (np.full((700, channels), np.nan), np.ones((700, 3 - channels))):
            with pytest.raises(InputError):
                listener.push(bad)
        updates.append(listener.push(chunk))
    assert "end_of_turn" in [event.kind for event in whole.events]
    assert [event for update in updates for event in update.events] == whole.events
    assert np.concatenate([update.may_speak for update in updates]).tolist() == whole.may_speak.tolist()
    assert listener.may_speak == whole.may_speak[-1]


@pytest.mark.parametrize(
    ("setup", "alone"), [("role", False), ("role", True), ("speaker", False), ("speaker_mono", False)]
)
def test_evaluation_hears_what_a_listener_does(call, samples, tmp_path, setup, alone):
    soundfile.write(tmp_path / "call.wav", samples, 8000)
    short = replace(call, audio=tmp_path / "call.wav", info=replace(call.info, samples=len(samples)))
    model, heard = untrained(setup), trials.one_microphone(short, 1) if alone else short
    clues = trials.hear_trial(Features(model, [heard], cached=False), heard).clues
    thresholds = Thresholds(end_of_turn=Patience(threshold=float(np.median(clues.p_change)), early=0.16, late=1))
    listener = Listener(model, 8000, thresholds, 1 if alone else 2)
    if alone:
        frames = zip(np.split(samples[:, 1], 375), rasterize(call.speech, 25, 375)[0], strict=True)
        live = [event for frame, agent in frames for event in listener.push(frame, agent).events]
    else:
        live = listener.push(samples).events
    assert len(live) > 2
    assert follow_floor(clues, thresholds, {})[1] == live


def test_an_agent_with_one_microphone_talks_on_until_it_is_interrupted(call):
    start, end = max(call.speech[1], key=lambda span: span[1] - span[0])
    speech = call.read(int(start * 8000), int(end * 8000))[:, 1]
    patience = Patience(threshold=1, early=0.6, late=0.6)
    listener = Listener(untrained(), 8000, Thresholds(interruption=patience, end_of_turn=patience))
    listener.push(np.r_[np.zeros(8000), speech[:2400], np.zeros(8000)], agent_speaking=True)
    assert listener.may_speak
    assert [(event.kind, event.speaker) for event in listener.push(speech[:8000], True).events] == [("interruption", 0)]
    assert not listener.may_speak
    assert [(event.kind, event.speaker) for event in listener.push(np.zeros(12_000)).events] == [("end_of_turn", 0)]
    assert listener.may_speak


def test_an_echo_is_not_the_other_speaker_and_a_copy_is_not_an_interruption(samples):
    agent = samples[:, 0]
    voiced = Voicing(8000, 2, 640)(np.c_[agent, 0.1 * np.pad(agent, (400, 0))[:-400]])
    assert voiced[:, 0].sum() > 50
    assert not voiced[:, 1].any()
    events = Listener(untrained(), 8000, Thresholds(), 2).push(np.c_[agent, agent]).events
    assert {(event.kind, event.speaker) for event in events} == {("start_of_turn", 0), ("end_of_turn", 0)}


@pytest.mark.parametrize("other", ["near leak", "late leak", "tone", "hiss"])
def test_only_a_voice_of_its_own_makes_the_other_channel_speak(samples, other):
    user, (noise, more) = (
        0.01 * samples[:, 0] / samples[:, 0].std(),
        np.random.default_rng(0).normal(size=(2, len(samples))),
    )
    sounds = {
        "near leak": 0.8 * user,
        "late leak": 0.25 * np.roll(user, 80),
        "tone": 0.3 * np.sin(np.arange(len(user)) / 3),
        "hiss": 0.2 * more,
    }
    alone, voiced = (
        Voicing(8000, 2, 640)(np.c_[user, second + 3e-4 * noise].astype(np.float32)) for second in (0, sounds[other])
    )
    assert voiced[alone[:, 0], 0].mean() > 0.85 and voiced[:, 1].mean() < 0.01


def test_two_who_speak_at_once_are_both_heard(samples):
    first = samples[:, 0]
    second = 0.5 * np.roll(first, 8 * 320)
    alone = Voicing(8000, 1, 640)(first[:, None])[:, 0]
    assert Voicing(8000, 2, 640)(np.c_[first, second])[alone & np.roll(alone, 8)].all(1).mean() > 0.7


def test_state_is_bounded_and_silence_and_clipping_are_fine(samples):
    listener, sizes = Listener(untrained(), 8000, Thresholds(), 2), []
    assert not listener.push(np.zeros((32_000, 2), np.int16)).events
    for _ in range(3):
        assert np.isfinite(listener.push(np.clip(100 * samples[:64_000], -1, 1)).turns.p_future).all()
        sizes.append(len(pickle.dumps((listener.voicing, listener.state))))
    assert max(sizes) - min(sizes) < 100


def test_a_listener_refuses_what_it_cannot_follow():
    with pytest.raises(InputError, match="needs two channels"):
        Listener(untrained("speaker_mono"), 8000, Thresholds())
    with pytest.raises(InputError, match="user is 1"):
        Listener(untrained(), 8000, Thresholds(), user=1)
    with pytest.raises(InputError, match="Leave agent_speaking out"):
        Listener(untrained(), 8000, Thresholds(), 2).push(np.zeros((10, 2)), agent_speaking=True)


def test_a_hit_comes_before_the_next_speech_and_a_late_cut_in_still_counts():
    voiced = np.outer(np.arange(100) < 25, [1, 0]) > 0
    clues = find_clues(Codebook(), np.full((100, 2), 0.5), voiced, {})
    cases = pandas.DataFrame(
        {"start": 1.0, "end": [2.1, 1.9, 1.9, 1.5], "speaker": 0, "due": [True, True, False, False]}
    )
    delays = Trial("", clues, {"end_of_turn": cases}, np.zeros((0, 2))).delays(
        "end_of_turn", [Patience(threshold=1, early=1, late=1)]
    )
    np.testing.assert_allclose(delays, [[1, np.nan, 1, np.nan]])


def test_the_interruption_rule_is_chosen_to_spare_backchannels():
    starts, real = np.arange(24) * 8.0, np.arange(24) % 2 == 1
    speech = np.c_[starts, starts + 4], np.c_[starts + 2, starts + np.where(real, 6, 2.6)]
    p_second = np.repeat(np.where(real, 0.9, 0.7), 200)
    clues = find_clues(Codebook("speaker_based"), np.c_[1 - p_second, p_second], rasterize(speech, 25, 4800).T, {})
    trial = Trial("", clues, {"interruption": overlap_cases(speech)}, np.zeros((0, 2)))
    default, chosen = trial.delays(
        "interruption", [Thresholds().interruption, choose_patience([trial], "interruption", 0.15)]
    )
    assert np.isfinite(default).all()
    np.testing.assert_allclose(chosen, np.where(real, 0.24, np.nan))


def test_no_call_chooses_its_own_thresholds(folds, tmp_path, monkeypatch):
    seen, score = [], endpointing.score_end_of_turn
    monkeypatch.setattr(
        endpointing, "score_end_of_turn", lambda parts, limit: seen.extend(parts) or score(parts, limit)
    )
    result = evaluate_end_of_turn(folds, out=tmp_path / "out")
    for run, (choosing, scored) in zip(folds.runs, seen, strict=True):
        held_out = json.loads((run.path / "splits.json").read_text())["test"]
        assert [trial.recording for trial in scored] == held_out
        assert {trial.recording for trial in choosing}.isdisjoint(held_out)
    assert result.metrics["timeout/cut_ins"] <= 0.15
    assert result.metrics["model/latency"] == pytest.approx(result.pauses.query("due")["model"].median())
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "metrics.json",
        "predictions.jsonl",
        "curves.csv",
        "latency.png",
    }
    with pytest.raises(InputError, match="not an empty folder"):
        evaluate_end_of_turn(folds, out=tmp_path / "out")


def test_thresholds_stay_with_their_model_and_are_never_overwritten(folds, tmp_path, capsys):
    run = tmp_path / "run"
    shutil.copytree(folds.runs[0].path, run, ignore=shutil.ignore_patterns("splits.json", "thresholds.json"))
    assert load_thresholds(run) == Thresholds()
    assert "choose-thresholds" in capsys.readouterr().err
    chosen, path = choose_thresholds(run)
    assert "47 pauses in 3 calls" in chosen.chosen_on
    assert "over the limit of 0.1%" in choose_thresholds(run, cut_ins=0.001, out=tmp_path / "strict.json")[0].chosen_on
    assert load_thresholds(run) == load_thresholds(run / "checkpoints" / "best.ckpt") == chosen
    with pytest.raises(InputError, match="exists"):
        choose_thresholds(run)
    with pytest.raises(InputError, match="Say where"):
        choose_thresholds(run / "checkpoints" / "last.ckpt")

    path.unlink()
    validation = load_corpus().splits["val"]
    features = Features(load_vap(run, precision="auto"), validation)
    trials.keep_thresholds(replace(folds, path=run), features, validation[:1])
    assert not path.exists()
    assert "10 holds and 10 shifts" in capsys.readouterr().err
    trials.keep_thresholds(replace(folds, path=run), features, validation)
    assert load_thresholds(run) == chosen

    assert Listener(folds.runs[0], 8000).thresholds == load_thresholds(folds.runs[0])
    assert Listener(folds.runs[0], 8000, path).thresholds == chosen
    with pytest.raises(InputError, match="does not exist"):
        load_thresholds(run / "mistyped")
    for text in ("{", '{"end_of_turn": {"threshold": 0.5, "early": 2, "late": 1}}', '{"end_of_tern": 1}'):
        path.write_text(text)
        with pytest.raises(InputError, match="is damaged" if text == "{" else "does not hold thresholds"):
            load_thresholds(run)


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(9001)


def stream(capsys, monkeypatch, *arguments, piped=b""):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Trickle(piped)))
    code, printed = main(["vap", "stream", *map(str, arguments)]), capsys.readouterr()
    return code, [json.loads(line) for line in printed.out.splitlines()], printed.err


def test_a_file_and_a_pipe_give_a_listeners_lines(model_path, samples, tmp_path, capsys, monkeypatch):
    soundfile.write(tmp_path / "call.wav", samples, 8000)
    update = Listener(load_vap(model_path), 8000, load_thresholds(model_path), 2, user=1).push(samples)
    code, lines, _ = stream(capsys, monkeypatch, model_path, tmp_path / "call.wav", "--user", 1)
    frames = [line for line in lines if line["kind"] == "prediction"]
    events = [line for line in lines if line["kind"] != "prediction"]
    assert code == 0
    np.testing.assert_allclose([line["p_future"] for line in frames], update.turns.p_future, atol=2e-4)
    assert [line["may_speak"] for line in frames] == update.may_speak.tolist()
    assert [(line["kind"], line["time"]) for line in events] == [(event.kind, event.time) for event in update.events]
    for name, raw in (
        ("s16le", (samples * 2**15).astype("<i2")),
        ("s32le", (samples * 2**31).astype("<i4")),
        ("f32le", samples),
    ):
        options = "--rate", 8000, "--channels", 2, "--format", name, "--user", 1, "--events-only"
        assert stream(capsys, monkeypatch, model_path, *options, piped=raw.tobytes())[:2] == (0, events)


@pytest.mark.parametrize(
    ("options", "piped", "message"),
    [
        ([], b"\0" * 8, "--rate"),
        (["--rate", 8000], b"", "is empty"),
        (["--rate", 8000], b"RIFF....WAVE", "not raw samples"),
        (["--rate", 8000, "--format", "f32le"], np.full(8, np.nan, "<f4").tobytes(), "not finite"),
        (["--rate", 8000, "--precision", "int3"], b"\0" * 8, "precision"),
        (["--rate", 8], b"\0" * 8, "not a sample rate"),
        (["call.wav", "--rate", 8000], b"", "Leave them out"),
    ],
    ids=["no rate", "empty", "header", "nan", "precision", "rate", "file with rate"],
)
def test_bad_input_to_the_command(model_path, capsys, monkeypatch, options, piped, message):
    code, lines, errors = stream(capsys, monkeypatch, model_path, *options, piped=piped)
    assert (code, lines) == (2, [])
    assert message in errors


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", ["closed pipe", "ctrl-c"])
def test_lines_come_while_the_input_is_open_and_it_stops_quietly(model_path, tmp_path, ending):
    (tmp_path / "own.json").write_text("{}")
    command = [
        sys.executable,
        "-m",
        "spatial_vap",
        "vap",
        "stream",
        model_path,
        "--rate=8000",
        f"--thresholds={tmp_path}/own.json",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A job in a shell's background would pass on its deafness to Ctrl-C.
    with subprocess.Popen(
        command, 0, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    ) as process:
        process.stdin.write(bytes(640))
        assert json.loads(process.stdout.readline())["time"] == 0.04
        if ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(bytes(640))
        assert process.wait(60) == (130 if ending == "ctrl-c" else 0)
        assert process.stderr.read() == b""
