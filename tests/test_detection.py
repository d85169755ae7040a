import os
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import InputError, load_corpus
from spatial_vap.core.audio import audio_info
from spatial_vap.core.resample import resample
from spatial_vap.vap import detection
from spatial_vap.vap.activity import merge_intervals, rasterize
from spatial_vap.vap.detection import agreement, detect_speech
from spatial_vap.vap.voice import voice_probability

SPLITS = load_corpus().splits
CALL = SPLITS["val"][0]
AUDIO = resample(torch.from_numpy(CALL.read(40_000, 64_000)).T, 8000, 16_000).numpy()


@pytest.fixture
def saved(tmp_path):
    """The sample call with other samples."""

    def save(samples, rate=8000, name="call"):
        soundfile.write(path := tmp_path / f"{name}.wav", samples, rate, "FLOAT")
        return replace(CALL, id=name, audio=path, info=audio_info(path))

    return save


def leaking(samples, db, delay_ms):
    return samples + np.roll(samples[:, ::-1], 8 * delay_ms, axis=0) * 10 ** (db / 20)


def test_every_channel_agrees_with_the_labels():
    calls = [call for split in SPLITS.values() for call in split]
    unlabelled = [replace(call, speech=(np.zeros((0, 2)),) * 2) for call in calls]
    assert min(agreement(*pair).min() for pair in zip(calls, detect_speech(unlabelled), strict=True)) >= 0.97


@pytest.mark.parametrize(
    ("db", "delay_ms", "gains"), [(-10, 20, (1, 1)), (-25, 100, (1, 1)), (-15, 5, (1, 0.1)), (-200, 0, (0.03, 0.03))]
)
def test_crosstalk_and_level(saved, db, delay_ms, gains):
    call = saved(leaking(CALL.read(), db, delay_ms) * gains)
    assert agreement(call, detect_speech([call])[0]).min() > 0.97


def test_a_listener_who_only_leaks_is_silent(saved):
    call = saved(leaking(CALL.read() * [1, 0], -12, 30))
    speech = detect_speech([call])[0]
    assert agreement(call, speech)[0] > 0.97 and not len(speech[1])


@pytest.mark.parametrize("db", [-200, -15])
def test_overlapping_speech_is_kept(saved, db):
    samples = CALL.read()
    samples[:, 1] = np.roll(samples[:, 1], 5 * 8000)
    frames = int(CALL.info.seconds * 100)
    first, second = rasterize(CALL.speech, 100, frames)
    both = first & np.roll(second, 500)
    found = rasterize(detect_speech([saved(leaking(samples, db, 20))])[0], 100, frames)
    assert both.sum() > 100 and found[:, both].mean() > 0.8


def test_another_sample_rate(saved):
    call = saved(resample(torch.from_numpy(CALL.read()).T, 8000, 44_100).T.numpy(), 44_100)
    assert agreement(call, detect_speech([call])[0]).min() > 0.97


@pytest.mark.parametrize("samples", [1, 300, 16_000])
def test_silence_has_no_speech(saved, samples):
    assert [spans.shape for spans in detect_speech([saved(np.zeros((samples, 2)))])[0]] == [(0, 2), (0, 2)]


def test_every_unusable_call_is_named(saved):
    mix = CALL.read().mean(1)
    calls = [saved(mix, name="mono"), saved(np.stack([mix, mix], 1), name="twice"), saved(CALL.read(), name="cut")]
    os.truncate(calls[2].audio, 10)
    with pytest.raises(InputError, match=r"(?s)3 problems.*mono.wav does not.*twice.wav has the same.*cut.wav"):
        detect_speech(calls)


@pytest.mark.parametrize("mixed", [False, True])
def test_refining_brings_utterances_closer_to_words(saved, mixed):
    loose = tuple(merge_intervals(words + [-0.4, 0.4], gap=0.5) for words in CALL.speech)
    call = replace(saved(CALL.read().mean(1)) if mixed else CALL, speech=loose)
    refined = detect_speech([call], refine=True)[0]
    assert agreement(CALL, loose).max() < 0.95 and agreement(CALL, refined).min() > 0.97
    assert not (rasterize(refined, 100, 10_000) & ~rasterize(loose, 100, 10_000)).any()


def test_a_sound_is_heard_once_under_any_name(saved, monkeypatch):
    samples = CALL.read(0, 100_000)
    call = saved(samples)
    first = detect_speech([call])[0]
    monkeypatch.setattr(detection, "_listen", lambda call: pytest.fail("heard again"))
    renamed = replace(call, id="other", audio=call.audio.rename(call.audio.with_name("other.wav")))
    np.testing.assert_equal(detect_speech([renamed])[0], first)
    with pytest.raises(pytest.fail.Exception):
        detect_speech([saved(samples[::-1])])


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.integers(0, AUDIO.shape[1]), max_size=8))
def test_any_chunking_and_batching_give_the_same_probabilities(cuts):
    state = {}
    chunks = [voice_probability(chunk, state) for chunk in np.split(AUDIO, sorted(cuts), axis=1)]
    alone = np.concatenate([voice_probability(row[None], {}) for row in AUDIO])
    assert alone.max() > 0.9
    np.testing.assert_allclose(np.concatenate(chunks, axis=1), alone, atol=1e-4)


def test_a_copy_of_the_state_is_a_snapshot():
    state = {}
    voice_probability(AUDIO[:, :20_000], state)
    np.testing.assert_array_equal(*(voice_probability(AUDIO[:, 20_000:], dict(state)) for _ in range(2)))
