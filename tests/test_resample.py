from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from spatial_vap.core.messages import InputError
from spatial_vap.core.resample import Resampler, resample

RATES = st.sampled_from([8000, 11_025, 16_000, 22_050, 24_000, 44_100, 44_101, 48_000]) | st.integers(500, 200_000)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def by_definition(audio, rate, new_rate):
    cutoff = 0.99 * min(1, new_rate / rate)
    centres = np.arange(len(audio) * new_rate // rate)[:, None] * rate / new_rate
    turns = cutoff * (np.arange(len(audio)) - centres)
    weights = cutoff * np.sinc(turns) * np.cos(np.pi * turns / 12) ** 2 * (np.abs(turns) < 6)
    return torch.from_numpy(weights @ audio.numpy()).float()


def test_golden():
    golden = np.load(Path(__file__).parent / "golden" / "trunk.npz")
    audio = torch.from_numpy(golden["frontend/pcm16k"] / 32768).float()
    causal = Resampler(16_000, 24_000)(audio[None, :1600], {})[0]
    assert_close(causal.numpy(), golden["frontend/resampled_24k"], atol=1e-6, rtol=0)
    assert_close(resample(audio[:800], 8000, 16_000).numpy(), golden["frontend/resampled_8k_to_16k"], atol=1e-6, rtol=0)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(RATES, RATES, st.integers(0, 300))
def test_any_rates_follow_the_definition(rate, new_rate, samples):
    audio = noise(samples)
    assert_close(resample(audio, rate, new_rate), audio if rate == new_rate else by_definition(audio, rate, new_rate))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(RATES, st.lists(st.integers(0, 40) | st.integers(0, 30_000), min_size=1, max_size=8))
def test_chunks_give_the_whole_and_on_time(rate, sizes):
    resampler, audio, state, parts = Resampler(rate, 16_000), noise(2, sum(sizes)), {}, []
    for index, chunk in enumerate(audio.split(sizes, dim=1)):
        parts.append(resampler(chunk, state))
        assert sum(part.shape[1] for part in parts) == sum(sizes[: index + 1]) * 16_000 // rate
    assert_close(torch.cat(parts, dim=1), resampler(audio, {}))


@pytest.mark.parametrize("rate", [8000, 11_025, 44_101])
def test_a_long_tone_stays_in_phase_with_a_small_state(rate):
    def tone(hz, late):
        return torch.sin(2 * torch.pi * 440 * (torch.arange(30 * hz).double() / hz - late)).float()[None]

    resampler, state = Resampler(rate, 16_000), {}
    assert_close(resampler(tone(rate, 0), state)[:, 100:], tone(16_000, 0.001)[:, 100:], atol=3e-3, rtol=0)
    assert state[resampler].untyped_storage().nbytes() < 1000 and resampler.kernel.numel() < 1_000_000


def test_autocast_and_leading_axes_change_nothing():
    audio = noise(2, 3, 500)
    with torch.autocast("cpu", torch.bfloat16):
        found = resample(audio, 8000, 16_000)
    assert_close(found[1, 2], resample(audio[1, 2], 8000, 16_000))


@pytest.mark.parametrize("rate", [0, -8000, 8000.5, "8000", None, float("nan"), float("inf")])
def test_bad_rates_are_refused(rate):
    with pytest.raises(InputError, match="sample rate"):
        Resampler(rate, 16_000)
