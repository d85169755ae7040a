"""The attention explorer, on a tiny Audio Flamingo 3."""

import io
import json
import shutil
from datetime import datetime

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect
from test_qa import save_af3

from spatial_vap import InputError, SpatialEncoder, explore_attention, plot_attention, train_spatial_qa
from spatial_vap.spatial.asking import SpatialQa
from spatial_vap.spatial.attention import attend
from spatial_vap.spatial.bases import assemble
from spatial_vap.spatial.foa import angle_between, plane_wave, read_foa, rotation, to_vector, turn
from spatial_vap.spatial.hearing import Heard
from spatial_vap.spatial.intensity import AZIMUTHS, ELEVATIONS, intensity_maps, steer
from spatial_vap.spatial.probing import silence
from spatial_vap.spatial.qa_settings import Design
from spatial_vap.views.attention_figure import AttentionFigure

NOISE = np.random.default_rng(0).normal(0, 0.1, 24_000).astype(np.float32)
FIELD = plane_wave(to_vector(60, 20))[:, None] * NOISE


@pytest.fixture(scope="module")
def run(scenes, encoder_run, tmp_path_factory):
    stages = {"stage1.max_steps": 1, "stage2.max_steps": 1, "stage2.lora_lr": 1e-2}
    return train_spatial_qa(
        base=save_af3(tmp_path_factory.mktemp("af3"), seed=0),
        beats_checkpoint=str(encoder_run.path),
        qa_root=scenes / "qa",
        runs=tmp_path_factory.mktemp("runs"),
        accelerator="cpu",
        overrides={"end_stage": 2, **stages, "max_new_tokens": 1, "max_test_samples": 2},
    )


@pytest.fixture
def explorer(run):
    return explore_attention(runs=run.path.parent, max_new_tokens=4, accelerator="cpu")


def wav(samples):
    soundfile.write(file := io.BytesIO(), samples, 16_000, format="WAV")
    return file.getvalue()


def upload(explorer, name, content):
    file = {"name": name, "type": "", "size": 0, "content": memoryview(content), "last_modified": datetime.now()}
    explorer.upload.value = [file]


def focus(explorer, *choice):
    for slider, index in zip(explorer.view.focus.children, choice, strict=True):
        slider.value = index


def eager(qa, field, seen):
    """What transformers makes of the whole sequence: `[A]` log-probabilities and `[A, layers, heads, K]` weights."""
    inputs, answer = qa.processor(question=seen.question, audio=field.T), torch.tensor([seen.answer_ids])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], answer[:, :-1]], 1)
    qa.model.model.language_model.set_attn_implementation("eager")
    output = qa.model(**{**inputs, "attention_mask": None}, output_attentions=True)
    steps = slice(-answer.shape[1], None)
    log_probs = output.logits[0, steps].log_softmax(-1).gather(1, answer.T)[:, 0]
    return (
        log_probs.numpy(),
        torch.cat(output.attentions)[:, :, steps].permute(2, 0, 1, 3).numpy(),
        inputs["input_ids"][0],
    )


def test_the_figure_shows_eager_attention(explorer):
    focus(explorer, 2, 1, 0)
    qa, picture, seen = explorer.subject.qa, explorer.picture, explorer.view.probe.attention
    assert qa.model.model.language_model.config._attn_implementation == "spatial_vap"
    assert [seen.answer] == qa.ask(explorer.form.clip.value, explorer.form.question.value, max_new_tokens=4)
    log_probs, weights, ids = eager(qa, read_foa(explorer.form.clip.value), seen)
    np.testing.assert_allclose(seen.weights, weights, atol=1e-5)
    np.testing.assert_allclose(seen.log_probs, log_probs, atol=1e-4)

    sound, spatial = (
        np.flatnonzero(ids == token) for token in (qa.processor.prompter.sound, qa.processor.prompter.spatial)
    )
    text, chosen = np.setdiff1d(range(1, len(ids)), [*sound, *spatial]), weights[2, 1, 0]
    for steps, places in zip(picture.shares.stacks, (sound[sound > 0], spatial, text, [0]), strict=True):
        top, _, bottom = steps.get_data()
        np.testing.assert_allclose(top - bottom, weights[:, 1, 0, places].sum(-1), atol=1e-5)
    (sounds, edges, _), (moments, bounds, _) = (curve.get_data() for curve in picture.moments.curves)
    np.testing.assert_allclose(sounds * np.diff(edges), chosen[sound[sound > 0]], atol=1e-5)
    np.testing.assert_allclose((moments * np.diff(bounds))[:-1], chosen[spatial][: len(moments) - 1], atol=1e-5)
    np.testing.assert_allclose(picture.words.bars.get_data().values, chosen[text], atol=1e-5)
    np.testing.assert_allclose(picture.heads.image.get_array(), weights[2][..., spatial].sum(-1).T, atol=1e-5)
    expected = np.tensordot(moments * np.diff(bounds), intensity_maps(read_foa(explorer.form.clip.value), bounds), 1)
    np.testing.assert_allclose(picture.map.image.get_array(), expected / expected.max(), atol=1e-4)


@pytest.mark.parametrize("layout", ["plain", "chat"])
@pytest.mark.parametrize("samples", [2800, 24_000])  # less than one group, and a repeated last row
def test_every_weight_has_one_place(run, encoder_run, layout, samples):
    design = Design(base=run.settings["base"], prompt_layout=layout)
    qa = SpatialQa(*assemble(design, SpatialEncoder.from_checkpoint(encoder_run.path, heads=False), bf16=False))
    seen = attend(qa, Heard(samples, True, audio=FIELD[:, :samples]), "Is <sound> here?", 2)
    np.testing.assert_allclose(seen.weights, eager(qa, FIELD[:, :samples], seen)[1], atol=1e-5)
    shares, moments = seen.shares(seen.select()), seen.along_time(seen.select())
    assert shares.sum() == pytest.approx(1) and [values.sum() for values, _ in moments.values()] == pytest.approx(
        shares[:2]
    )
    assert moments["<sound>"][1][[0, -1]] == pytest.approx([0.04 * (layout == "plain"), samples / 16_000], abs=0.025)


def test_looking_runs_no_model_and_leaves_no_trace(explorer):
    calls, first, sound = [], explorer.view.image.value, explorer.view.microphone.player.value
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        focus(explorer, 1, 1, 1)
        explorer.view.microphone.azimuth.value = 90
        assert explorer.view.image.value != first and explorer.view.microphone.player.value != sound
        fresh = AttentionFigure(explorer.view.probe)
        fresh.choose(1, 1, 1)
        fresh.map.microphone.set_data([90], [0])
        assert fresh.painter.png() == explorer.view.image.value
    assert not calls
    explorer.picture.figure.savefig(saved := io.BytesIO(), format="png")
    on_screen, on_paper = (
        np.asarray(Image.open(file).convert("L"), float) for file in (io.BytesIO(explorer.view.image.value), saved)
    )
    assert (abs(on_screen - on_paper) > 60).mean() < 0.005
    assert on_paper[30:55, 800:].min() < 128  # the caption


def test_masks_and_rotations_are_the_models_own(explorer):
    qa, field, before = explorer.subject.qa, read_foa(explorer.form.clip.value), explorer.view.probe.truth
    explorer.view.each_angle.click()
    explorer.view.rotation.value, explorer.view.span.value = 90, (0.5, 1.5)
    turned, seen = turn(field, rotation(90)), explorer.view.probe.attention
    assert len(explorer.view.probe.answers) == 12
    assert [explorer.view.probe.answers[-60]] == qa.ask(
        turn(field, rotation(-60)).T, seen.question, 16_000, max_new_tokens=4
    )
    change = eager(qa, silence(turned, 0.5, 1.5), seen)[0].sum() - eager(qa, turned, seen)[0].sum()
    assert (
        explorer.picture.masks.dots.axes.patches[0].get_height() == pytest.approx(change, abs=1e-3)
        and abs(change) > 1e-3
    )
    np.testing.assert_allclose((explorer.view.probe.truth["azimuth_deg"] - before["azimuth_deg"]) % 360, 90, atol=1e-3)
    assert explorer.view.probe.tracks.equals(explorer.subject.encoder.localize(turned.T, sample_rate=16_000))


def test_wrong_uploads_leave_it_usable(explorer):
    wrong = {"notes.wav": b"text", "empty.wav": b"", "stereo.wav": wav(FIELD[:2].T), "blip.wav": wav(FIELD.T[:99])}
    for name, content in wrong.items():
        upload(explorer, name, content)
        assert name in explorer.message.text and "/" + name not in explorer.message.text
    for name, samples in {"silence.wav": 0 * FIELD.T, "long.wav": np.tile(FIELD.T, (14, 1))}.items():
        upload(explorer, name, wav(samples))
        assert not explorer.message.text and name in explorer.view.answer.text
    assert "0 to 20.0 s of its 21.0 s" in explorer.view.answer.text
    explorer.form.start.value = 30
    assert "Cannot take" in explorer.message.text
    explorer.form.start.value, explorer.form.question.value = 20, " "
    assert "Type a question" in explorer.message.text
    explorer.form.question.value = r"$\oops{$ <b>"
    assert not explorer.message.text and explorer.view.probe.question == r"$\oops{$ <b>"


def test_a_run_without_its_encoder_and_data_says_so(run, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / "moved")
    file = moved / "stage2_encoder_lora" / "train_args.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"beats_checkpoint": "gone/encoder", "qa_root": "gone"}))
    explorer = explore_attention(moved, tmp_path, max_new_tokens=2, accelerator="cpu")
    assert "There are no tracks" in explorer.notes.text and "cannot be offered" in explorer.notes.text
    upload(explorer, "mine.wav", wav(FIELD.T))
    assert explorer.view.probe.tracks is None and explorer.view.probe.truth is None and explorer.view.image.value

    shutil.copytree(run.settings["beats_checkpoint"], tmp_path / "encoder")
    assert explore_attention(moved, tmp_path, accelerator="cpu").subject.encoder is not None


def test_the_static_figure(run, scenes, tmp_path):
    clip, options = min((scenes / "audio" / "test").iterdir()), {"max_new_tokens": 2, "accelerator": "cpu"}
    figure = plot_attention(run, clip, "Where?", token=0, **options)
    figure.savefig(tmp_path / "figure.pdf")
    bars = next(axes for axes in figure.axes if "silenced" in axes.get_title("left")).patches
    assert sum(bar.get_width() for bar in bars) == pytest.approx(soundfile.info(clip).duration)
    with pytest.raises(InputError, match="no layer 2. Choose from 0 to 1"):
        plot_attention(run, clip, "Where?", layer=2, **options)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.floats(-180, 180), st.floats(-90, 90))
def test_the_map_and_the_microphone_find_a_plane_wave(azimuth, elevation):
    field = plane_wave(direction := to_vector(azimuth, elevation))[:, None] * NOISE[:4000]
    (found,) = intensity_maps(field, np.array([0, 0.25]))
    row, column = np.unravel_index(found.argmax(), found.shape)
    assert angle_between(to_vector(AZIMUTHS[column], ELEVATIONS[row]), direction) < 5
    np.testing.assert_allclose(steer(field, azimuth, elevation), NOISE[:4000], atol=1e-5)


def test_in_jupyterlab(lab, run, tmp_path):
    (tmp_path / "notes.wav").write_text("not a sound")
    (clip := tmp_path / "<b>mine.wav").write_bytes(wav(FIELD.T))
    with lab.open("explore_attention", runs=run.path.parent, max_new_tokens=3, accelerator="cpu") as notebook:
        page = notebook.page
        notebook.expect_message("The dataset says")
        picture = page.locator("img.widget-image")
        before = picture.screenshot()
        page.locator(".widget-slider", has_text="Layer").locator(".noUi-handle").press("ArrowRight")
        notebook.settle()
        expect(page.locator(".widget-slider", has_text="Layer").locator(".widget-readout")).to_have_text("0")
        assert picture.screenshot() != before

        notebook.upload("Upload FOA", tmp_path / "notes.wav")
        notebook.expect_message("notes.wav")
        notebook.upload("Upload FOA", clip)
        notebook.expect_message("<b>mine.wav.")
        page.locator(".widget-slider", has_text="Rotate").locator(".noUi-handle").press("ArrowRight")
        notebook.expect_message("<b>mine.wav, rotated by 15°")
        expect(page.locator(".jupyter-widgets b")).to_have_count(0)
