import struct

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap.core.messages import InputError
from spatial_vap.core.resample import resample
from spatial_vap.spatial.foa import (
    angle_between,
    foa_blocks,
    intensity_direction,
    plane_wave,
    read_foa,
    rotation,
    to_angles,
    to_vector,
    turn,
)

NOISE = np.random.default_rng(0).normal(0, 0.1, (8000, 4)).astype(np.float32)
W, Y, Z, X = NOISE.T
FUMA = np.stack([W / 2**0.5, X, Y, Z], 1)
azimuths, elevations = st.floats(-179, 179), st.floats(-89, 89)
quick = settings(derandomize=True, deadline=None, max_examples=30)


def test_conventions_read_as_ambix():
    n3d = NOISE * [1, 3**0.5, 3**0.5, 3**0.5]
    for samples, convention in ((NOISE, None), (FUMA, "FuMa"), (n3d, "n3d")):
        field = read_foa(samples, 16_000, convention)
        assert field.dtype == np.float32
        np.testing.assert_allclose(field, NOISE.T, atol=1e-6)


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT"])
def test_the_header_declares_b_format(tmp_path, subtype):
    path = tmp_path / "take.wav"
    soundfile.write(path, FUMA, 16_000, subtype, format="WAVEX")
    np.testing.assert_allclose(read_foa(path), FUMA.T, atol=1e-4)
    ordinary = struct.pack("<HH", 0, 0x10) + bytes.fromhex("800000aa00389b71")
    ambisonic = struct.pack("<HH", 0x0721, 0x11D3) + bytes.fromhex("8644c8c1ca000000")
    path.write_bytes(path.read_bytes().replace(ordinary, ambisonic, 1))
    np.testing.assert_allclose(read_foa(path), NOISE.T, atol=1e-4)
    with pytest.raises(InputError, match="declares B-format"):
        read_foa(path, convention="n3d")


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100, 48_000])
def test_parts_and_blocks_equal_the_whole(tmp_path, rate):
    path = tmp_path / "take.wav"
    soundfile.write(path, NOISE, rate, "FLOAT")
    whole = resample(torch.from_numpy(NOISE.T), rate, 16_000).numpy()
    np.testing.assert_allclose(read_foa(path), whole, atol=1e-6)
    np.testing.assert_allclose(read_foa(path, start=0.077, seconds=0.05), whole[:, 1232:2032], atol=1e-6)
    np.testing.assert_allclose(np.concatenate(list(foa_blocks(NOISE, 0.033, rate)), 1), whole, atol=1e-6)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((NOISE.T, 16_000), "four channels"),
        ((W, 16_000), "four channels"),
        ((NOISE,), "sample_rate"),
        ((NOISE * np.nan, 16_000), "not finite"),
        ((NOISE, 16_000, "acn"), "Choose from"),
        ((NOISE, 16_000, None, 2.0), "lasts 0.5 s"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        read_foa(*arguments)


def test_a_stereo_file_is_named(tmp_path):
    soundfile.write(tmp_path / "stereo.wav", NOISE[:, :2], 16_000)
    with pytest.raises(InputError, match="stereo.wav has 2 channels"):
        read_foa(tmp_path / "stereo.wav")


@quick
@given(azimuths, elevations, azimuths, elevations, st.booleans())
def test_a_field_turns_with_its_label(azimuth, elevation, by, up, mirror):
    direction, matrix = to_vector(azimuth, elevation), rotation(by, up, mirror)
    np.testing.assert_allclose(to_angles(direction), (azimuth, elevation), atol=1e-9)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(3), atol=1e-12)
    assert np.linalg.det(matrix) == pytest.approx(-1 if mirror else 1)
    assert (
        angle_between(intensity_direction(turn(plane_wave(direction)[:, None] * W, matrix)), matrix @ direction) < 0.01
    )


def test_tensors_turn_in_batches_like_arrays():
    fields, matrices = np.stack([NOISE.T, FUMA.T]), np.stack([rotation(30, 10), rotation(-100, mirror=True)])
    expected = np.stack([turn(field, matrix) for field, matrix in zip(fields, matrices, strict=True)])
    for given_matrices in (matrices, torch.from_numpy(matrices)):
        torch.testing.assert_close(turn(torch.from_numpy(fields), given_matrices), torch.from_numpy(expected))


def test_silence_points_nowhere():
    directions = intensity_direction(np.zeros((2, 4, 4000)), 0.1)
    assert directions.shape == (2, 3, 3) and not directions.any()
    assert (angle_between(directions, [1, 0, 0]) == 90).all()
