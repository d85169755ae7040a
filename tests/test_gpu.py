"""A GPU gives the CPU's numbers. These need no download."""

import numpy as np
import pytest
import torch

from spatial_vap import SpatialEncoder, load_vap, train_spatial_encoder
from spatial_vap.vap.mimi import Mimi

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    ("precision", "compiled", "tolerance"), [("fp32", False, 5e-3), ("bf16", False, 5e-2), ("bf16", True, 5e-2)]
)
def test_mimi(precision, compiled, tolerance):
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(0)
    tensors, audio = MimiModel(MimiConfig()).state_dict(), torch.rand(2, 16_000 * 32) - 0.5
    expected, mimi = Mimi(tensors)(audio), Mimi(tensors, precision=precision).cuda()
    if compiled:
        mimi.compile_kernels()
    for rows in (1, 2):
        assert (mimi(audio[:rows].cuda()).cpu() - expected[:rows]).norm() / expected[:rows].norm() < tolerance


@pytest.mark.parametrize(
    ("setup", "choices"),
    [("role", {"compile": True}), ("speaker", {"pos_encoding": "rope"}), ("speaker_mono", {"cache": False})],
)
def test_turn_taking(train_tiny, calls, setup, choices):
    no_dropout = {"vap.temporal.dropout": 0, "vap.feature_dropout": 0}
    run = train_tiny(no_dropout, setup=setup, accelerator="cuda", **choices)
    on_cpu = train_tiny(no_dropout | {"vap.precision": "32-true"}, setup=setup, **choices | {"compile": False})
    np.testing.assert_allclose(run.history["train/loss"], on_cpu.history["train/loss"], atol=0.02)
    if setup != "speaker_mono":
        found, expected = (load_vap(run, device).predict(calls / "test" / "test.flac") for device in ("cuda", "cpu"))
        np.testing.assert_allclose(found.p_future, expected.p_future, atol=2e-3)


def test_spatial_encoder(scenes, tmp_path):
    run = train_spatial_encoder(data=scenes, runs=tmp_path, overrides={"recipe": {"epochs": 2, "batch_size": 4}})
    encoder, audio = SpatialEncoder.from_checkpoint(run.path), next(scenes.rglob("*.wav"))
    expected, found = encoder.localize(audio, threshold=0), encoder.cuda().localize(audio, threshold=0)
    np.testing.assert_allclose(found["activity"], expected["activity"], atol=0.01)
