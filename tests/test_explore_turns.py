"""The turn explorer shows what the models really computed, and works in JupyterLab."""

import re
import shutil
from datetime import datetime

import numpy as np
import pytest
import soundfile
import torch
from browser import expect
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import evaluate_vap, explore_turns, load_corpus, load_vap, plot_turns, vap_settings
from spatial_vap.vap.activity import rasterize
from spatial_vap.vap.model import build_model
from spatial_vap.views import turn_explorer
from spatial_vap.views.readings import read_call
from spatial_vap.views.timeline import COLUMNS, decimate
from spatial_vap.views.turn_figure import patterns
from spatial_vap.views.turn_lanes import scores


def untrained(setup="role", **choices):
    torch.manual_seed(0)
    model = build_model(vap_settings(frontend="mel", setup=setup, **choices).vap).eval()
    for name, weight in model.named_parameters():
        if re.search("[qk]_proj", name):
            weight.data *= 5  # so that attention is far from uniform
    return model


@pytest.fixture
def call(calls):
    return load_corpus(calls).splits["test"][0]


def upload(explorer, *paths):
    facts = {"type": "", "size": 0, "last_modified": datetime.now()}
    explorer.upload.value = [{"name": path.name, "content": memoryview(path.read_bytes()), **facts} for path in paths]


@given(st.integers(2, 20_000), st.floats(0, 0.99), st.floats(0.001, 1))
@settings(derandomize=True, deadline=None)
def test_decimation_keeps_the_extremes(count, start, share):
    times, values = np.arange(count) / 25, np.random.default_rng(count).random(count)
    span = start * times[-1], (start + share) * times[-1]
    x, low, high = decimate(times, values, span)
    inside = values[(span[0] <= times) & (times <= span[1])]
    assert len(x) == len(low) <= COLUMNS + 3
    assert low.min() <= inside.min(initial=1) and high.max() >= inside.max(initial=0)


@pytest.mark.parametrize(
    "choices", [{}, {"pos_encoding": "alibi"}, {"pos_encoding": "sinusoidal"}, {"setup": "speaker"}]
)
def test_the_attention_shown_turns_the_values_into_the_output(call, choices, monkeypatch):
    monkeypatch.setattr("spatial_vap.views.readings.BLOCK_SECONDS", 7)
    model, seen = untrained(**choices), {}
    module = model.cross.layers[-1].mha_cross.attend if model.channels == 2 else model.transformer.layers[-1].mha.attend

    def note(_, inputs, output):
        seen.setdefault(id(inputs[3]), (inputs[3], []))[1].append(torch.stack([inputs[2], output]))

    module.register_forward_hook(note)
    reading = read_call(model, call, "model")
    laps = [torch.cat(parts, dim=2)[:, -1].unflatten(-1, (module.heads, -1)).numpy() for _, parts in seen.values()]
    half = int(model.recipe.segment_sec * 25 / 2)
    for frame in (0, 3, 174, 175, 249, 250, 400, len(reading.turns) - 1):
        lap = max(frame // half - 1, 0) if len(laps) > 1 else 0
        (values, outputs), stop = laps[lap], frame - lap * half + 1
        for head in range(module.heads):
            weights = reading.attention((frame + 1) / 25, list(reading.layers)[-1], head)
            assert weights @ values[stop - len(weights) : stop, head] == pytest.approx(
                outputs[stop - 1, head], abs=3e-3
            )


@pytest.mark.parametrize("setup", ["role", "speaker", "speaker_mono"])
def test_plotted_values_are_the_models(call, setup):
    model, logits = untrained(setup), []
    view = explore_turns([], model, recording=call).view
    vad = rasterize(call.speech, 25, len(view.scene.readings[0].turns)).T if setup == "speaker_mono" else None
    model.vap_head.register_forward_hook(lambda _, __, output: logits.append(output[0]))
    turns = model.predict(call.audio, vad=vad)
    view.timeline.span, view.timeline.cursor = (4, 14), 10
    printed = plot_turns(model, call, span=(4, 14), cursor=10)
    for place, shares in ((2, turns.p_now), (3, turns.p_future)):
        above, below = view.timeline.signals[place]["marks"]
        expected = np.interp(above["x"], turns.times, shares[:, 0])
        assert len(expected) > 250 and np.add(above["high"], below["low"]) - 0.5 == pytest.approx(expected, abs=2e-4)
        heights = printed.axes[place].collections[0].get_paths()[0].vertices[:, 1]
        assert heights.max() == pytest.approx(max(expected.max(), 0.5), abs=2e-4)
    best = torch.cat(logits)[249].softmax(-1).topk(5)
    _, bins, chances = patterns(view.scene.readings[0], 10)
    assert (bins == model.codebook.table[best.indices].numpy()).all() and chances == pytest.approx(best.values.numpy())
    attention = view.timeline.attention[0]["marks"][0]
    assert attention["x"][-1] == 10 and sum(attention["high"]) / 25 == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("setup", ["role", "speaker"])
def test_decisions_and_scores_are_the_evaluations(train_tiny, calls, setup):
    run = train_tiny(setup=setup)
    view, evaluation = explore_turns(run.path.parent).view, evaluate_vap(run, calls)
    view.menus.timing.value = "all"
    plotted = sorted(
        point for mark in view.timeline.decisions[0]["marks"] for point in zip(mark["x"], mark["y"], strict=True)
    )
    assert np.array(plotted) == pytest.approx(
        evaluation.predictions.sort_values("time")[["time", "p_shift"]].to_numpy(), abs=2e-3
    )
    assert scores(view.decided[0])["f1_macro"] == pytest.approx(evaluation.metrics["test/all/f1_macro"])


def test_moves_run_no_model(call):
    models = untrained(), untrained("speaker")
    view = explore_turns([], *models, recording=call).view
    for module in (module for model in models for module in model.modules()):
        module.register_forward_pre_hook(lambda *_: pytest.fail("A model ran."))
    view.timeline.cursor, view.timeline.span, view.menus.sound.value, view.menus.head.value = 9, (2, 12), True, 1
    view.menus.layer.value, view.priors[0].slider.value = "cross 0 on the other channel, channel 1", 64
    assert "no such layer" in view.timeline.attention[0]["marks"][0]["label"]
    assert (view.decided[0]["p"] > 0.5).all() and not (view.decided[1]["p"] > 0.9).any()
    view.menus.worst.click()
    holds = view.decided[0].query("label == 'HOLD'")
    assert view.timeline.cursor == holds["time"][holds["p"].idxmax()]
    assert view.figure().axes[0].get_xlim() == view.timeline.span
    view.menus.layer.index = 0
    assert view.menus.layer.label == "mean of all" and view.timeline.attention[0]["marks"][0]["x"]


def test_wrong_uploads_and_choices_leave_it_usable(call, tmp_path):
    explorer = explore_turns([], untrained(), untrained("speaker"), recording=call)
    soundfile.write(mono := tmp_path / "mono.wav", call.read(0, 24_000).mean(1), 8000)
    soundfile.write(short := tmp_path / "short.wav", np.zeros(5), 8000)
    (empty := tmp_path / "empty.wav").touch()
    rttm = call.audio.with_suffix(".rttm")
    for files, cause in [
        ([empty], "Cannot read empty.wav"),
        ([short], "shorter"),
        ([rttm], "Choose one"),
        ([mono, rttm], "past the end"),
        ([mono], "needs two"),
    ]:
        upload(explorer, *files)
        assert cause in explorer.message.text and explorer.view.scene.call is explorer.recording.value is call
    explorer.against.index = 0
    upload(explorer, mono)
    assert explorer.view.timeline.seconds == 3 and "0 of 0" in explorer.view.priors[0].summary.text
    explorer.against.index = 2
    assert "needs two" in explorer.message.text and explorer.against.index == 0
    upload(explorer, call.audio)
    assert "speech detected" in explorer.recording.label and len(explorer.view.scene.events)


def test_a_run_outlives_its_corpus(train_tiny, calls):
    run = train_tiny()
    assert turn_explorer.turn_runs(run) == turn_explorer.turn_runs(run.path.parent.parent) == [run]
    moved = shutil.move(calls, calls.with_name("moved"))
    explorer = explore_turns(run.path)
    assert "upload a recording" in explorer.message.text
    upload(explorer, *(moved / "train").iterdir())
    assert "trained on this recording" in explorer.view.priors[0].summary.text


def test_the_first_run_can_be_made_from_the_widget(train_tiny, calls, tmp_path, monkeypatch):
    panel = explore_turns(tmp_path / "runs", corpus=calls)
    assert f"spatial-vap vap train --runs {tmp_path / 'runs'}" in panel.children[0].text
    from spatial_vap.vap import training

    run = train_tiny()
    monkeypatch.setattr(training, "train_vap", lambda **_: run)
    panel.children[1].click()
    assert panel.view.scene.readings[0].model.recipe == load_vap(run).recipe


def test_in_jupyterlab(lab, train_tiny, call, tmp_path):
    name = "<img src=x> $a$"
    with lab.open("explore_turns", runs=train_tiny(name=name).path.parent) as notebook:
        page = notebook.page
        canvas, summary = page.locator(".jp-OutputArea canvas"), page.locator(".spatial-vap-message", has_text=name)
        panel = page.get_by_text(f"{name}: likeliest classes")
        expect(panel).to_contain_text("at 0.00 s")
        canvas.click()
        expect(panel).not_to_contain_text("at 0.00 s")
        span = canvas.get_attribute("data-span")
        canvas.press("+")
        expect(canvas).not_to_have_attribute("data-span", span)

        page.locator(".noUi-handle").first.press("Home")
        expect(summary).to_contain_text(" 0 called shifts")
        picture = canvas.evaluate("canvas => canvas.toDataURL()")
        page.locator(".noUi-handle").first.press("End")
        expect(summary).not_to_contain_text(" 0 called shifts")
        page.wait_for_function("old => document.querySelector('.jp-OutputArea canvas').toDataURL() != old", arg=picture)
        page.get_by_label("Sound", exact=True).select_option("spectrogram")
        page.get_by_role("button", name="Next worst mistake").click()
        notebook.expect_message("Mistake 1 of")

        (wrong := tmp_path / "<b>notes.wav").write_text("not audio")
        notebook.upload("Upload", wrong)
        notebook.expect_message("Cannot read <b>notes.wav as audio")
        soundfile.write(right := tmp_path / "short.wav", call.read(0, 16_000).mean(1), 8000)
        notebook.upload("Upload", right)
        expect(canvas).to_have_attribute("data-span", "0,2")
        page.get_by_role("button", name="Play").click()
        expect(panel).to_contain_text("at 2.00 s")  # the playhead followed the sound to its end
        expect(page.locator(".jp-OutputArea :is(img, b, mjx-container)")).to_have_count(0)

        bug = "explorer.view.menus.worst.on_click(lambda _: 1 / 0)"  # one that no guard sees must fail a test too
        page.evaluate(
            "code => jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code}).done", bug
        )
        page.get_by_role("button", name="Next worst mistake").click()
        notebook.expect_message("makes no mistake")
        while not notebook.errors:
            page.wait_for_timeout(50)
        assert "ZeroDivisionError" in notebook.errors.pop()
