"""Matching, DCASE's scores, localisation and the encoder's training job."""

import json

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import InputError, SpatialEncoder, train_spatial_encoder
from spatial_vap.cli import main
from spatial_vap.core.files import load_tensors
from spatial_vap.spatial.dataset import Truth
from spatial_vap.spatial.encoder_settings import encoder_settings
from spatial_vap.spatial.encoder_training import EncoderLearner, _data
from spatial_vap.spatial.foa import to_vector
from spatial_vap.spatial.heads import Tracks
from spatial_vap.spatial.localization import _continuation
from spatial_vap.spatial.matching import LossSettings, match_tracks, stack_truths, track_losses
from spatial_vap.spatial.seld_metrics import Heard, count_clip, seld_scores

quick = settings(derandomize=True, deadline=None, max_examples=30)


def random_case(seed, sources, tracks=3, frames=12):
    random = np.random.default_rng(seed)
    truth = Truth(
        random.integers(5, size=sources),
        random.random((sources, frames)) < 0.6,
        to_vector(*random.uniform(-80, 80, (2, sources, frames))).astype(np.float32),
        np.where(random.random((sources, frames)) < 0.3, np.nan, 2).astype(np.float32),
        random.random((sources, frames)) < 0.2,
    )
    torch.manual_seed(seed)
    shape = (1, tracks, frames)
    direction = torch.nn.functional.normalize(torch.randn(*shape, 3), dim=-1)
    return Tracks(torch.randn(shape), torch.randn(*shape, 5), direction, torch.rand(shape) + 3), stack_truths([truth])


@quick
@given(st.integers(0, 10_000), st.integers(0, 5))
def test_each_active_source_gets_one_track_while_tracks_last(seed, sources):
    tracks, targets = random_case(seed, sources)
    for matched, active in zip(match_tracks(tracks, targets)[0].T, targets.active[0].T, strict=True):
        chosen = matched[matched >= 0]
        assert active[chosen].all() and len(chosen.unique()) == len(chosen) == min(int(active.sum()), 3)


@quick
@given(st.integers(0, 10_000), st.integers(0, 3), st.permutations(range(3)))
def test_the_loss_ignores_the_order_of_tracks(seed, sources, order):
    tracks, targets = random_case(seed, sources)
    first, second = (
        track_losses(each, targets, LossSettings(), torch.eye(5))
        for each in (tracks, Tracks(*(part[:, order] for part in tracks)))
    )
    torch.testing.assert_close(first, second)
    assert all(value.isfinite() for value in first.values())


def test_a_source_stays_on_its_track_unless_another_is_much_better():
    active = np.array([[1, 1], [0, 1]], dtype=bool)
    truth = Truth(
        np.array([0, 0]), active, np.zeros((2, 2, 3), np.float32), np.float32([[1, 1], [9, 9]]), np.zeros((2, 2), bool)
    )

    def track_of_first(own_distance):
        distance = torch.tensor([[[1.0, own_distance], [50, 1], [50, 9]]])
        tracks = Tracks(torch.zeros(1, 3, 2), torch.zeros(1, 3, 2, 1), torch.zeros(1, 3, 2, 3), distance)
        return match_tracks(tracks, stack_truths([truth]))[0, :, 1].tolist().index(0)

    assert (track_of_first(2.5), track_of_first(3.5)) == (0, 1)


def heard(*events):
    rows = [(frame, label, azimuth) for label, azimuth, frames in events for frame in frames]
    frame, label, azimuth = np.array(rows, int).reshape(-1, 3).T
    return Heard(frame, label, to_vector(azimuth, 0))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([(0, 90, range(10)), (0, 0, range(10))], (1, 0, 0, 1)),  # either order
        ([(0, 10, range(10))], (2 / 3, 0.5, 10, 0.5)),  # one missed
        ([(0, 0, range(10)), (0, 90, range(10)), (0, 180, range(10))], (0.8, 0.5, 0, 1)),  # one too many
        ([(0, 0, range(10)), (0, 120, range(10))], (0.5, 0.5, 15, 1)),  # one too far
        ([], (0, 1, 180, 0)),
    ],
)
def test_dcase_scores_of_two_dogs(found, expected):
    scores = seld_scores([count_clip(heard((0, 0, range(10)), (0, 90, range(10))), heard(*found), 3)], "x")
    assert [scores[f"x/{name}"] for name in ("F20", "ER20", "LE", "LR")] == pytest.approx(expected, abs=1e-6)


def test_tracks_carry_on_across_windows():
    tracks = Tracks(torch.full((3, 1), 5.0), 9 * torch.eye(3)[:, None], torch.eye(3)[:, None], torch.ones(3, 1))
    shuffled = Tracks(*(part[[2, 0, 1]] for part in tracks))
    assert torch.equal(shuffled.direction[_continuation(tracks, shuffled)], tracks.direction)


def train(scenes, runs, recipe=None, **choices):
    overrides = {"recipe": {"epochs": 3, "batch_size": 4, "crop_sec": 2.5, **(recipe or {})}}
    return train_spatial_encoder(data=scenes, runs=runs, overrides=overrides, accelerator="cpu", **choices)


def test_data_may_start_from_home(scenes, monkeypatch):
    monkeypatch.setenv("HOME", str(scenes.parent))
    assert _data(encoder_settings(data=f"~/{scenes.name}")) == _data(encoder_settings(data=scenes))


def test_a_killed_encoder_run_resumes_exactly(scenes, tmp_path, monkeypatch):
    whole = train(scenes, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(EncoderLearner, "before_update", lambda self, step: 1 / (step - 3))
        train(scenes, tmp_path, name="killed")
    resumed = train(scenes, tmp_path, name="killed")
    first, second = (
        load_tensors(run.path / "checkpoints" / "last.ckpt")["model_state_dict"] for run in (whole, resumed)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert resumed.metrics == whole.metrics and {"test/F20", "test/ER20", "test/LE", "test/LR"} <= whole.metrics.keys()


def test_upstreams_recipe_trains_only_what_it_should(scenes, encoder_run, tmp_path):
    recipe = {"trained_trunk_layers": 0, "spatial_from_epoch": 0, "class_rest_epochs": 9, "ema": 0}
    tuned = train(scenes, tmp_path, recipe, start_from=str(encoder_run.path))
    before, after = (SpatialEncoder.from_checkpoint(run.path).state_dict() for run in (encoder_run, tuned))
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {
        name
        for name in before
        if name.startswith(("patch_", "encoder.pos_conv", "encoder.layers", "encoder.rel")) or ".class_head" in name
    }
    with pytest.raises(InputError, match="Set start_from"):
        train(scenes, tmp_path, config="released")


@pytest.mark.parametrize("seconds", [0.2, 3, 3.04, 25.5])
def test_localize_covers_any_length(encoder_run, tmp_path, seconds):
    samples = np.random.default_rng(0).uniform(-0.1, 0.1, (round(seconds * 48_000), 4))
    soundfile.write(tmp_path / "scene.wav", samples, 48_000, "FLOAT")
    encoder = SpatialEncoder.from_checkpoint(encoder_run.path)
    found = encoder.localize(tmp_path / "scene.wav", threshold=0)
    assert list(found)[:6] == ["time_s", "track", "label", "azimuth_deg", "elevation_deg", "distance_m"]
    assert found["time_s"].unique().tolist() == [frame / 10 for frame in range(round(seconds * 10))]
    assert found.equals(encoder.localize(samples, sample_rate=48_000, threshold=0))
    assert encoder.localize(samples, sample_rate=48_000, threshold=1).plot_tracks().get_xlabel() == "time (s)"
    with pytest.raises(InputError, match="four channels"):
        encoder.localize(samples[:, :2], sample_rate=48_000)


def test_the_commands(tmp_path, capsys):
    def run(*arguments):
        assert main(["qa", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    made = run("simulate", "--out", tmp_path / "scenes", "--set", "scenes={train: 2, valid: 1, test: 1}")
    assert made["scenes"] == {"train": 2, "valid": 1, "test": 1}
    trained = run(
        "train-encoder",
        "--data",
        made["path"],
        "--runs",
        tmp_path,
        "--name",
        "ear",
        "--set",
        "recipe={epochs: 1, batch_size: 2}",
    )
    assert trained["path"] == str(tmp_path / "ear") and trained["metrics"]["test/clips"] == 1
