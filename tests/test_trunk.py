"""The trunk gives upstream's numbers, and nothing in a model hears the future."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import InputError, Turns, vap_settings
from spatial_vap.core.settings import merge
from spatial_vap.vap.attention import CausalAttention
from spatial_vap.vap.model import build_model
from spatial_vap.vap.recipe import Recipe
from spatial_vap.vap.trunk import Trunk

GOLDEN = np.load(Path(__file__).parent / "golden" / "trunk.npz")
CASES = sorted(key.split("/")[0] for key in GOLDEN if key.endswith("/config"))
SCHEMES = ["alibi", "rope", "sinusoidal", "none"]
SETUPS = ["role", "speaker", "speaker_mono"]


def test_all_golden_cases_are_present():
    assert len(CASES) == 8


@pytest.mark.parametrize("case", CASES)
def test_golden_trunk(case):
    arrays = {key.removeprefix(f"{case}/"): GOLDEN[key] for key in GOLDEN if key.startswith(f"{case}/")}
    recipe = Recipe.parse(merge(json.loads(str(arrays.pop("config")))))
    tensors = {key: torch.from_numpy(array).float() for key, array in arrays.items()}
    trunk = Trunk(recipe, tensors["features"].shape[-1]).eval()
    trunk.load_state_dict({key[8:]: tensor for key, tensor in tensors.items() if key.startswith("weights/")})
    embedding = trunk.embed(tensors["features"], tensors.get("vad"))
    torch.testing.assert_close(embedding, tensors["embedding"], atol=1e-4, rtol=0)
    torch.testing.assert_close(trunk.vap_head(embedding), tensors["logits"], atol=1e-4, rtol=0)


def small_model(setup, scheme, frontend="mel"):
    torch.manual_seed(0)
    overrides = {"vap.temporal": {"d_model": 32, "n_layers": 2, "window_sec": 0.4}, "vap.segment_sec": 1}
    model = build_model(vap_settings(frontend=frontend, setup=setup, pos_encoding=scheme, overrides=overrides).vap)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.ndim == 2:
            parameter.data.normal_(std=0.2)
    return model.eval()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("setup", "frontend"), [*((setup, "mel") for setup in SETUPS), ("role", "mimi")])
def test_later_audio_never_changes_an_earlier_frame(setup, frontend, scheme):
    model = small_model(setup, scheme, frontend)
    audio, vad = torch.rand(1, model.channels, 40 * 640) - 0.5, torch.rand(1, 2, 40) > 0.5
    other, other_vad = audio.clone(), vad.clone()
    other[..., 23 * 640 :], other_vad[..., 23:] = 0.3, ~vad[..., 23:]
    with torch.no_grad():
        first, second = model(audio, vad), model(other, other_vad)
    assert torch.equal(first[:, :23], second[:, :23]) and not torch.equal(first[:, 23], second[:, 23])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.sampled_from(SETUPS),
    st.sampled_from(["alibi", "rope", "none"]),
    st.sampled_from([8000, 16_000, 44_100, 48_000]),
    st.lists(st.floats(0, 1), max_size=6),
)
def test_a_stream_equals_predict(setup, scheme, rate, cuts):
    model, random = small_model(setup, scheme), np.random.default_rng(0)
    samples = random.uniform(-0.5, 0.5, (3 * rate + 7, 2))
    vad = random.random((75, 2)) > 0.5 if setup == "speaker_mono" else None
    whole, stream, parts, done = model.predict(samples, rate, vad), model.stream(rate), [], 0
    for stop in [*sorted(int(cut * len(samples)) for cut in cuts), len(samples)]:
        parts.append(
            stream.push(samples[done:stop], None if vad is None else vad[done * 25 // rate : stop * 25 // rate])
        )
        done = stop
    live = Turns.join(parts)
    np.testing.assert_array_equal(live.times, whole.times)
    np.testing.assert_allclose(live.p_future, whole.p_future, atol=1e-4)
    np.testing.assert_allclose(live.p_shift, whole.p_shift, atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 200), st.none() | st.integers(1, 100), st.sampled_from(["none", "rope", "alibi"]))
def test_attention_sees_exactly_its_window(frames, window, positions):
    torch.manual_seed(frames)
    query, key, value = torch.randn(3, 1, frames, 8)
    value.requires_grad_()
    CausalAttention(2, window, positions)(query, key, value)[0, -1].sum().backward()
    assert value.grad[0].any(-1).nonzero().flatten().tolist() == list(
        range(max(frames - (window or frames), 0), frames)
    )


def test_attention_dropout_keeps_the_mean():
    torch.manual_seed(0)
    layer, inputs = CausalAttention(2, 20, "alibi", dropout=0.3), torch.randn(3, 1, 70, 8)
    draws = layer(*inputs.expand(3, 4000, 70, 8))
    torch.testing.assert_close(draws.mean(0), layer.eval()(*inputs)[0], atol=0.08, rtol=0)
    assert draws.std(0).min() > 0


@pytest.mark.parametrize(
    ("setup", "arguments", "message"),
    [
        ("role", (np.zeros(8000),), "give sample_rate"),
        ("role", (np.zeros(100), 8000), "shorter than one frame"),
        ("role", (np.zeros(8000), 0), "not a sample rate"),
        ("role", (np.full(8000, np.inf), 8000), "not finite"),
        ("role", (np.zeros(8000), 8000, np.zeros((25, 2))), "Only a speaker_mono"),
        ("speaker", (np.zeros(8000), 8000), "needs two"),
        ("speaker_mono", (np.zeros(8000), 8000), "give vad"),
        ("speaker_mono", (np.zeros(8000), 8000, np.zeros((50, 2))), "25 frames at 25 Hz, but vad has 50"),
        ("speaker_mono", (np.zeros(8000), 8000, np.zeros((2, 25))), r"\[frames, 2\]"),
    ],
)
def test_predict_names_the_fault(setup, arguments, message):
    with pytest.raises(InputError, match=message):
        small_model(setup, "alibi").predict(*arguments)
