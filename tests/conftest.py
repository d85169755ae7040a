import os
import shutil
import tempfile
from pathlib import Path

import pytest
import soundfile

from spatial_vap.core.files import sample_data

os.environ["MPLBACKEND"] = "Agg"
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core to itself
    os.environ["OMP_NUM_THREADS"] = "1"

TINY_VAP = {
    "vap.temporal": {"d_model": 32, "n_layers": 1},
    "vap.speeds": [1, 1.1],
    "vap.segment_sec": 4,
    "vap.batch_size": 4,
    "vap.max_steps": 6,
    "vap.validations_per_epoch": 3,
}


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Tests neither read nor fill the user's cache."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPATIAL_VAP_CACHE", folder)
        yield Path(folder)


@pytest.fixture
def calls(tmp_path):
    """A corpus that a test may damage: one sample call in each split."""
    for split in ("train", "val", "test"):
        (tmp_path / "calls" / split).mkdir(parents=True)
        audio = min((sample_data("harper_valley") / split).glob("*.flac"), key=lambda path: soundfile.info(path).frames)
        for suffix in (".flac", ".rttm"):
            shutil.copy(audio.with_suffix(suffix), tmp_path / "calls" / split / f"{split}{suffix}")
    return tmp_path / "calls"


@pytest.fixture
def train_tiny(calls, tmp_path):
    """`train_vap` at a size that takes a second."""
    from spatial_vap import train_vap

    def train(overrides=None, **choices):
        choices = {"frontend": "mel", "corpus": calls, "runs": tmp_path / "runs", "accelerator": "cpu", **choices}
        return train_vap(overrides=TINY_VAP | (overrides or {}), **choices)

    return train


@pytest.fixture(scope="session")
def scenes(private_cache):
    """A small simulated dataset, with questions."""
    from spatial_vap import simulate

    scene = {"seconds": (2, 3), "sources": (1, 2), "rooms": 3}
    return simulate(scenes={"train": 8, "valid": 3, "test": 4}, questions_per_scene=3, scene=scene).path


@pytest.fixture(scope="session")
def encoder_run(scenes, tmp_path_factory):
    """A compact encoder after two steps."""
    from spatial_vap import train_spatial_encoder

    overrides = {"recipe": {"epochs": 1, "batch_size": 4}}
    return train_spatial_encoder(
        data=scenes, runs=tmp_path_factory.mktemp("runs"), overrides=overrides, accelerator="cpu"
    )


@pytest.fixture(scope="session")
def lab(private_cache, tmp_path_factory):
    """One JupyterLab and one Chromium for all the widget tests."""
    from browser import jupyter_lab

    with jupyter_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab
