from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap.core.messages import InputError
from spatial_vap.vap.codebook import Codebook

GOLDEN = dict(np.load(Path(__file__).parent / "golden" / "codebooks.npz"))
MODES = {"role": "role_relative", "speaker": "speaker_based"}


@pytest.mark.parametrize("kind", MODES)
@pytest.mark.parametrize("rate", ["12_5", "25", "50"])
def test_golden_labels(kind, rate):
    hz, vad = float(rate.replace("_", ".")), torch.from_numpy(GOLDEN[f"vad_{rate}"])
    book, cut = Codebook(MODES[kind], hz), Codebook(MODES[kind], hz, cut_center_frame=True)
    np.testing.assert_allclose(book.bin_sec, GOLDEN[f"{kind}_bin_sec_{rate}"], atol=1e-5)
    np.testing.assert_array_equal(book.bin_frames, GOLDEN[f"{kind}_bin_frames_{rate}"])
    np.testing.assert_array_equal(book.table, GOLDEN[f"{kind}_table"])
    np.testing.assert_array_equal(cut.encode(vad), GOLDEN[f"{kind}_labels_cut_{rate}"])
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32):
        np.testing.assert_array_equal(book.encode(vad.to(dtype)), GOLDEN[f"{kind}_labels_{rate}"])


@pytest.mark.parametrize("kind", MODES)
@pytest.mark.parametrize("autocast", [False, True])
def test_golden_readouts(kind, autocast):
    book, logits, previous = Codebook(MODES[kind]), torch.from_numpy(GOLDEN[f"{kind}_logits"]), GOLDEN["prev_spk"]
    with torch.autocast("cpu", enabled=autocast):
        found = {
            "p_now": book.p_now(logits),
            "p_future": book.p_future(logits),
            "p_shift": book.p_shift(logits, previous),
        }
        sweep = [book.p_shift(logits, previous, float(scale)) for scale in GOLDEN["scales"]]
    for name, value in (found | {"p_shift_by_scale": torch.stack(sweep)}).items():
        assert value.dtype == torch.float32
        np.testing.assert_allclose(value, GOLDEN[f"{kind}_{name}"], atol=1e-5, rtol=0)
    np.testing.assert_array_equal(found["p_shift"] > 0.5, GOLDEN[f"{kind}_pred"])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(list(MODES.values())), st.booleans(), st.integers(1, 60), st.integers(0, 999))
def test_a_window_with_its_context_has_the_labels_of_the_whole(mode, cut, frames, seed):
    book = Codebook(mode, 12.5, cut_center_frame=cut)
    vad = torch.rand(2, 2, 200, generator=torch.Generator().manual_seed(seed)) > 0.5
    window = book.encode(vad[..., 70 - book.context : 70 + frames + book.context])
    assert torch.equal(window[:, book.context : -book.context], book.encode(vad)[:, 70 : 70 + frames])


@pytest.mark.parametrize("mode", MODES.values())
def test_follows_its_input_without_reading_values_and_saves_nothing(mode):
    book = Codebook(mode)
    assert not book.state_dict()
    assert book.encode(torch.zeros(3, 2, 7, device="meta")).shape == (3, 7)
    assert book.p_shift(torch.zeros(3, book.classes, device="meta"), 1).device.type == "meta"
    assert book.encode(torch.zeros(1, 2, 0)).shape == (1, 0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Codebook("role"), "role_relative"),
        (lambda: Codebook("speaker_based", 1), "at least one frame"),
        (lambda: Codebook(bin_sec=[1, 1]), "four bins"),
        (lambda: Codebook(num_hist_bins=1), "num_hist_bins"),
        (lambda: Codebook(threshold=0), "threshold"),
        (lambda: Codebook().encode(torch.zeros(1, 50, 2)), "shape"),
        (lambda: Codebook().p_now(torch.zeros(256)), "136"),
        (lambda: Codebook(bin_sec=[1, 1, 1, 1]).p_now(torch.zeros(136)), "p_now"),
        (lambda: Codebook().p_shift(torch.zeros(136), prior=0), "prior"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
