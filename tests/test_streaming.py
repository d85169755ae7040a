"""Live calls: alone and in batches, in each precision, for a long time, and exported."""

import json
import runpy
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import Frontend, InputError, Turns, push_many, vap_settings
from spatial_vap.cli import main
from spatial_vap.vap import cpc
from spatial_vap.vap.checkpoints import pack_model
from spatial_vap.vap.frontends import build_frontend
from spatial_vap.vap.model import VapModel
from spatial_vap.vap.onnx_export import export_onnx

SETUPS = ["role", "speaker", "speaker_mono"]


class Smoothed(Frontend):
    """A plug-in whose state cannot be stacked."""

    def encode_block(self, audio, state):
        count = state.get(self, 0)
        state[self] = count + audio.shape[1] // 640
        return audio.unflatten(1, (-1, 4, 160)).std(-1) + torch.arange(count, state[self])[:, None].sin()


@cache
def small(setup="role", frontend="mel", scheme="alibi", window=0.4, frame_hz=25, layers=2):
    torch.manual_seed(0)
    stack = {"d_model": 32, "n_layers": layers, "window_sec": window}
    overrides = {"vap.temporal": stack, "vap.segment_sec": 1, "vap.bandwidth_hz": 4000, "vap.gain_control": True}
    overrides |= {} if setup == "role" else {"vap.cross": stack | {"n_layers": 1}}
    name = "mel" if frontend == "plug-in" else frontend
    recipe = vap_settings(frontend=name, setup=setup, pos_encoding=scheme, frame_hz=frame_hz, overrides=overrides).vap
    ears = {
        "cpc": lambda: cpc.CPC(cpc.CPCEncoder().state_dict(), frame_hz),
        "mimi": lambda: build_frontend("mimi", frame_hz, window=10),
        "mel": lambda: build_frontend("mel", frame_hz),
        "plug-in": lambda: Smoothed(4, 25),
    }
    model = VapModel(recipe, ears[frontend]())
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.ndim == 2:
            parameter.data.normal_(std=0.2)
    return model.eval()


def teardown_module():
    small.cache_clear()


def call(model, seconds, rate, seed=0):
    random = np.random.default_rng(seed)
    level = np.repeat(random.uniform(0, 1, seconds * 5) ** 3, rate // 5)[:, None]
    vad = random.random((int(seconds * model.codebook.frame_hz), 2)) > 0.5
    return level * random.uniform(-1, 1, (seconds * rate, 2)), vad if model.recipe.arch == "anchored" else None


def push_in_pieces(stream, samples, vad, cuts):
    vads = [vad, *[None if vad is None else vad[:0]] * len(cuts)]
    return Turns.join([stream.push(*piece) for piece in zip(np.split(samples, cuts), vads, strict=True)])


def assert_same(found, expected, tolerance=1e-4):
    np.testing.assert_array_equal(found.times, expected.times)
    for name in ("p_now", "p_future", "p_shift"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=tolerance)


@pytest.mark.parametrize(
    ("frontend", "frame_hz", "rate"),
    [("mimi", 25, 8000), ("mimi", 12.5, 44_100), ("cpc", 50, 16_000), ("cpc", 12.5, 48_000)],
)
def test_each_frontend_streams_as_it_predicts(frontend, frame_hz, rate):
    model = small("role", frontend, frame_hz=frame_hz)
    samples = (32_767 * call(model, 2, rate)[0]).astype(np.int16)
    cuts = np.sort(np.random.default_rng(rate).integers(0, len(samples), 15))
    assert_same(push_in_pieces(model.stream(rate), samples, None, cuts), model.predict(samples, rate))


def check_batch(model, seed, seconds=2):
    """Calls at three rates join at different times and send chunks of mixed sizes; one starts again midway."""
    random, rates = np.random.default_rng(seed), [8000, 16_000, 44_100, 8000]
    calls = [call(model, seconds, rate, row) for row, rate in enumerate(rates)]
    streams, heard = [model.stream(rate) for rate in rates], [[] for _ in rates]
    for tick in range(1000):
        if tick == 4:
            streams[0].reset()
            heard[0].clear()
        if not (rows := [row for row in range(min(tick + 2, 4)) if streams[row].samples < len(calls[row][0])]):
            break
        sizes = [int(random.choice([0, 0.013, 0.16, 0.16, 0.16]) * rates[row]) for row in rows]
        chunks = [calls[row][0][streams[row].samples :][:size] for row, size in zip(rows, sizes, strict=True)]
        vads = [None if calls[row][1] is None else calls[row][1][: 0 if heard[row] else None] for row in rows]
        for row, turns in zip(rows, push_many([streams[row] for row in rows], chunks, vads), strict=True):
            heard[row].append(turns)
    for parts, (samples, vad), rate in zip(heard, calls, rates, strict=True):
        assert_same(Turns.join(parts), model.predict(samples, rate, vad))


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.sampled_from(SETUPS), st.sampled_from(["alibi", "rope"]), st.sampled_from([0.4, None]), st.integers(0, 99))
def test_batch_mates_change_nothing(setup, scheme, window, seed):
    check_batch(small(setup, "mel", scheme, window), seed)


@pytest.mark.parametrize(("setup", "frontend"), [("role", "mimi"), ("speaker", "cpc"), ("role", "plug-in")])
def test_each_frontend_in_a_batch(setup, frontend):
    check_batch(small(setup, frontend, frame_hz=25), seed=0, seconds=1)


def test_a_batch_reads_the_weights_once():
    model, rows = small(), []
    streams = [model.stream(8000) for _ in range(3)]
    with streams[0].model.vap_head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits))):
        push_many(streams, np.zeros((3, 640)))
    assert rows == [3]


@pytest.mark.parametrize(
    ("setup", "bad", "vad", "cause"),
    [
        ("role", np.full((640, 2), np.nan), None, "not finite"),
        ("role", np.zeros(640), None, "has had 2"),
        ("role", np.zeros((2, 640)), None, r"\[samples, channels\]"),
        ("speaker", np.zeros(640), None, "needs two"),
        ("speaker_mono", np.zeros((640, 2)), None, "give vad"),
        ("speaker_mono", np.zeros((64_000, 2)), np.zeros((1, 2)), "vad covers"),
    ],
)
def test_a_refused_chunk_changes_no_stream(setup, bad, vad, cause):
    model = small(setup)
    (samples, activity), streams = call(model, 1, 8000), [model.stream(8000), model.stream(8000)]
    nothing = None if activity is None else activity[:0]
    starts = push_many(streams, [samples[:1000]] * 2, [activity] * 2)
    with pytest.raises(InputError, match=cause):
        streams[1].push(bad, vad)
    with pytest.raises(InputError, match=cause):
        push_many(streams, [samples[1000:], bad], [nothing, vad])
    for stream, start in zip(streams, starts, strict=True):
        parts = [start, stream.push([], nothing), stream.push(samples[1000:], nothing)]
        assert_same(Turns.join(parts), model.predict(samples, 8000, activity))


def test_bad_requests_are_refused(tmp_path):
    stream = small().stream(8000)
    for request, cause in [
        (lambda: push_many([stream, stream], [[], []]), "twice"),
        (lambda: push_many([stream], []), "1 streams but 0 chunks"),
        (lambda: small().stream(8000, "int4"), "fp32, bf16 or int8"),
        (lambda: small(scheme="sinusoidal").stream(8000), "cannot stream"),
        (lambda: export_onnx(small(window=None), tmp_path), "fixed size"),
        (lambda: export_onnx(small(), tmp_path, sample_rate=44_101), "usual rate"),
    ]:
        with pytest.raises(InputError, match=cause):
            request()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_silence_and_clipping_are_fine(precision):
    samples = np.concatenate([np.zeros(8000), np.sign(np.sin(np.arange(8000) / 9)), np.zeros(8000)])
    found, expected = small().stream(8000, precision).push(samples), small().predict(samples, 8000)
    assert np.abs(found.p_future - expected.p_future).mean() < 0.01


@pytest.mark.parametrize(("scheme", "window"), [("alibi", 0.4), ("rope", 0.4)])
def test_an_old_stream_is_no_larger_and_has_forgotten(scheme, window):
    model = small(scheme=scheme, window=window)
    old, tail = model.stream(8000), call(model, 12, 8000, seed=1)[0]
    old.push(tail[:8000])
    size = old.nbytes
    old.push(call(model, 120, 8000)[0])
    np.testing.assert_allclose(old.push(tail).p_future[-20:], model.predict(tail, 8000).p_future[-20:], atol=1e-4)
    assert old.nbytes == size > 0


@pytest.mark.parametrize(("setup", "frontend", "frame_hz"), [("role", "mimi", 12.5), ("speaker_mono", "cpc", 25)])
def test_int8_goes_between_the_graph_and_the_layers(setup, frontend, frame_hz):
    model = small(setup, frontend, frame_hz=frame_hz, layers=1)
    (samples, vad), stream = call(model, 2, 8000), model.stream(8000, "int8")
    expected = model.predict(samples, 8000, vad).p_future
    for cuts in ([640, 1280, 3200, 3840, 4160, 4800, 12_800, 13_440], np.arange(1, 25) * 640):
        moved = np.abs(push_in_pieces(stream, samples, vad, cuts).p_future - expected)
        assert stream.short_cut.results["logits"].any() and 0 < moved.mean() < 0.005 and moved.max() < 0.02
        stream.reset()


def test_onnx_of_a_speaker_model(tmp_path):
    model = small("speaker", "mel", "rope", layers=1)
    export_onnx(model, tmp_path, sample_rate=44_100)
    example, samples = runpy.run_path(str(tmp_path / "example.py")), call(model, 4, 44_100)[0].astype(np.float32)
    state, expected = example["new_call"](), model.predict(samples, 44_100)
    steps = [example["step"](state, audio=chunk) for chunk in samples.reshape(50, -1, 2)]
    for name in ("p_now", "p_future"):
        np.testing.assert_allclose(np.concatenate([step[name] for step in steps]), getattr(expected, name), atol=1e-3)


def test_the_exported_example_runs_without_torch(tmp_path, capsys):
    model, folder, wav = small(layers=1), tmp_path / "onnx", tmp_path / "call.wav"
    torch.save({"format_version": 1, **pack_model(model)}, tmp_path / "model.ckpt")
    main(["vap", "export", str(tmp_path / "model.ckpt"), "--format", "onnx", "--out", str(folder), "--json"])
    assert json.loads(capsys.readouterr().out)["p_future_difference"] < 1e-3
    soundfile.write(wav, call(model, 4, 16_000)[0], 16_000)
    script = "import runpy, sys; sys.modules.update(torch=None, spatial_vap=None, onnx=None); del sys.argv[0]; "
    script += "runpy.run_path(sys.argv[0], run_name='__main__')"
    lines = subprocess.check_output([sys.executable, "-c", script, folder / "example.py", wav], text=True).splitlines()
    np.testing.assert_allclose(np.loadtxt(lines)[:, 1:], model.predict(wav).p_future[1::2], atol=1e-3)
    soundfile.write(wav, np.zeros(8000), 8000)
    refused = subprocess.run([sys.executable, folder / "example.py", wav], capture_output=True, text=True)
    assert refused.returncode == 1 and refused.stderr.startswith(f"Cannot use {wav}: it has 16 bits, 8000 Hz")
