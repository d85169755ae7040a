import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from conftest import TINY_VAP
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import (
    InputError,
    cross_validate,
    evaluate_vap,
    explore_turns,
    load_corpus,
    load_vap,
    prepare_vap,
    push_many,
    train_vap,
)
from spatial_vap.cli import main
from spatial_vap.core.audio import audio_info
from spatial_vap.core.resample import resample
from spatial_vap.room.calls import RoomSettings, track_calls, tracking_metrics
from spatial_vap.room.staging import Staging, stage
from spatial_vap.room.tracking import Tracker
from spatial_vap.spatial.foa import rotation, to_vector, turn
from spatial_vap.spatial.rooms import Room, render_source
from spatial_vap.vap.model import build_model
from spatial_vap.vap.settings import vap_settings
from spatial_vap.vap.training_data import training_features, training_splits
from spatial_vap.views.room_view import room_panel

CALL = load_corpus().splits["val"][0]
few = settings(derandomize=True, deadline=None, max_examples=4)


def gap(first, second):
    return np.abs((first - second + 180) % 360 - 180)


@pytest.fixture(scope="module")
def field():
    return next(stage(CALL, RoomSettings().test, "val")[0])[:, : 16 * 16_000]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return build_model(vap_settings(setup="room", frontend="mel", overrides=TINY_VAP).vap).eval()


def test_frames_go_to_the_right_talker():
    metrics = tracking_metrics(track_calls(load_corpus().splits["test"], RoomSettings().test, "test"))
    assert metrics["tracking/right_talker"] >= 0.95 and metrics["tracking/azimuth_error_deg"] <= 8


def test_talkers_are_numbered_as_they_first_speak():
    for call in track_calls(load_corpus().splits["val"], RoomSettings().test, "val"):
        assert call.speech[0].min() < call.speech[1].min()


@pytest.mark.parametrize("separation", [0, 10])
def test_one_place_is_one_talker(separation):
    (heard,), _ = stage(CALL, Staging(separation_deg=(separation, separation), snr_db=(20, 20), measured=1), "val")
    tracks = Tracker()(heard[:, : 40 * 16_000])
    assert np.isnan(tracks.azimuth_deg[:, 1]).all() and not tracks.activity[:, 1].any() and not tracks.told_apart.any()


def test_silence_and_noise_have_no_talkers(model):
    for samples in (np.zeros((32_000, 4)), np.random.default_rng(0).normal(0, 0.1, (32_000, 4))):
        turns = model.predict(samples, 16_000)
        assert np.isnan(turns.azimuth_deg).all() and np.isfinite(turns.p_future).all()


@pytest.mark.parametrize("turned", [60, 180])
def test_a_fan_is_no_talker(turned):
    (heard,), seats = stage(CALL, Staging(separation_deg=(120, 120), snr_db=(20, 20), measured=1), "val")
    heard, away = heard[:, : 30 * 16_000], seats[0] + turned * np.sign(np.sin(np.radians(seats[1] - seats[0])))
    fan = render_source(np.random.default_rng(0).normal(size=heard.shape[1]), 2 * to_vector(away, 0), Room(rt60=0.3))
    found = Tracker()(heard + 0.01 * fan / fan[0].std()).azimuth_deg[-1]
    assert gap(found[:, None], seats).min(0).max() < 10


def test_slow_movement_is_followed():
    voices = resample(torch.from_numpy(CALL.read(0, 40 * 8000)).T, 8000, 16_000).numpy()
    walk = np.linspace(0, 60, 400)
    heard = render_source(voices[0], 1.5 * to_vector(walk, 0), Room()) + render_source(
        voices[1], 1.5 * to_vector(-100, 0), Room()
    )
    tracks = Tracker()(heard)
    talker = int(CALL.speech[1].min() < CALL.speech[0].min())
    speaking = tracks.activity[:, talker] > 0.5
    errors = gap(tracks.azimuth_deg[:, talker], walk.repeat(5))[speaking]
    assert np.nanmedian(errors) < 8 and gap(tracks.azimuth_deg[-1, 1 - talker], -100) < 8


@few
@given(angle=st.floats(-180, 180))
def test_turning_the_field_turns_only_the_azimuths(model, field, angle):
    before, after = model.predict(field.T, 16_000), model.predict(turn(field, rotation(angle)).T, 16_000)
    assert np.nanmax(gap(after.azimuth_deg, before.azimuth_deg + angle)) < 0.5
    assert np.abs(after.p_future - before.p_future).mean() < 1e-3


@few
@given(rate=st.sampled_from([16_000, 44_100, 48_000]), cuts=st.lists(st.integers(0, 250_000), max_size=8))
def test_streamed_equals_offline(model, field, rate, cuts):
    samples, stream = resample(torch.from_numpy(field), 16_000, rate).numpy().T, model.stream(rate)
    stream.push(samples[-30_000:])
    stream.reset()
    whole, pieces = model.predict(samples, rate), []
    for piece in np.split(samples, sorted(cuts)):
        for bad in (samples[:99, :2], np.full((99, 4), np.nan)):
            with pytest.raises(InputError):
                stream.push(bad)
        pieces.append(stream.push(piece))
    np.testing.assert_allclose(whole.join(pieces).to_frame().astype(float), whole.to_frame().astype(float), atol=1e-3)


def test_rooms_are_stepped_together_and_their_state_is_bounded(model, field):
    rooms = [field.T, turn(field, rotation(90)).T[::-1].copy()]
    streams, parts, sizes = [model.stream(16_000) for _ in rooms], [], []
    for start in range(0, field.shape[1], 32_000):
        chunks = [room[start : start + 32_000] for room in rooms]
        with pytest.raises(InputError, match="four channels"):
            push_many(streams, [chunks[0], chunks[1][:, :2]])
        parts.append(push_many(streams, chunks))
        sizes.append(streams[0].nbytes)
    assert sizes[-1] == sizes[-3] > streams[0].inner.nbytes  # 4 s are whole windows of the voice detector
    for room, pieces in zip(rooms, zip(*parts, strict=True), strict=True):
        whole, live = model.predict(room, 16_000), pieces[0].join(pieces)
        np.testing.assert_allclose(live.p_future, whole.p_future, atol=1e-4)
        np.testing.assert_allclose(live.azimuth_deg, whole.azimuth_deg, atol=1e-3)
    with pytest.raises(InputError, match="different kinds"):
        push_many([streams[0], streams[1].inner], [[], []])


def test_logits_and_fuma_files_agree_with_predict(model, field, tmp_path):
    expected = model.predict(field.T, 16_000)
    with torch.no_grad():
        np.testing.assert_allclose(
            model.codebook.p_future(model(torch.from_numpy(field)[None]))[0], expected.p_future, atol=1e-4
        )
    w, y, z, x = field
    soundfile.write(tmp_path / "room.amb", np.stack([w / 2**0.5, x, y, z], 1), 16_000, "FLOAT", format="WAV")
    np.testing.assert_allclose(model.predict(tmp_path / "room.amb").azimuth_deg, expected.azimuth_deg, atol=0.1)
    with pytest.raises(InputError, match="four"):
        model.predict(CALL.audio)


def test_ambisonic_recordings_are_a_corpus(tmp_path, capsys):
    for split, calls in load_corpus().splits.items():
        (folder := tmp_path / "rooms" / split).mkdir(parents=True)
        soundfile.write(folder / "talk.flac", next(stage(calls[0], Staging(), split)[0]).T.clip(-1, 1), 16_000)
        shutil.copy(calls[0].audio.with_suffix(".rttm"), folder / "talk.rttm")
    choices = {"frontend": "mel", "corpus": tmp_path / "rooms", "runs": tmp_path / "runs", "overrides": TINY_VAP}
    with pytest.raises(InputError, match="room setup"):
        train_vap(**choices)
    run = train_vap(setup="room", **choices)
    assert run.metrics["tracking/right_talker"] > 0.9 and "tracking/azimuth_error_deg" not in run.metrics
    assert evaluate_vap(run, tmp_path / "rooms").metrics["test/loss"] == pytest.approx(
        run.metrics["test/loss"], rel=1e-3
    )

    main(["vap", "predict", str(run.path), str(folder / "talk.flac"), "--out", str(tmp_path / "turns.csv")])
    assert "azimuth_deg_talker_1" in (tmp_path / "turns.csv").read_text().partition("\n")[0]
    capsys.readouterr()
    main(["vap", "stream", str(run.path), str(folder / "talk.flac")])
    lines = capsys.readouterr().out
    assert '"azimuth_deg"' in lines and "end_of_turn" in lines and "NaN" not in lines
    assert load_vap(run).predict(folder / "talk.flac").columns == ("talker_0", "talker_1")
    for kind in ("release", "onnx"):
        assert main(["vap", "export", str(run.path), "--format", kind, "--out", str(tmp_path / kind)]) == 2


def test_a_call_in_two_splits_is_recognised_in_any_room(calls, tmp_path):
    for suffix in (".flac", ".rttm"):
        shutil.copy(sorted((calls / "train").glob(f"*{suffix}"))[0], calls / "test" / f"again{suffix}")
    with pytest.raises(InputError, match="same recording"):
        train_vap(setup="room", frontend="mel", corpus=calls, runs=tmp_path / "runs", overrides=TINY_VAP)


def test_one_test_setting_leaves_the_others():
    changed = RoomSettings.parse({"test": {"snr_db": [10, 10]}}).test
    assert (changed.separation_deg, changed.measured) == ((60, 180), 1)


def test_each_speed_of_a_training_call_has_its_own_room(calls):
    chosen = vap_settings(setup="room", frontend="mel", overrides=TINY_VAP)
    corpus = training_splits(chosen, load_corpus(calls))
    plain, faster = training_features(chosen, corpus, torch.device("cpu"))[0].splits["train"]
    assert plain is corpus.splits["train"][0] and gap(plain.seats_deg, faster.seats_deg).min() > 1
    assert faster.info.seconds == pytest.approx(plain.info.seconds / 1.1)
    assert (
        tracking_metrics([replace(faster, speech=tuple(1.1 * times for times in faster.speech))])[
            "tracking/right_talker"
        ]
        > 0.9
    )


def test_calls_with_one_file_name_get_different_seats():
    first, second = (stage(replace(CALL, id=f"{name}/audio"), Staging(), "train")[1] for name in ("one", "two"))
    assert gap(first, second).max() > 1


def test_preparing_unannotated_calls_stages_their_speech(calls, tmp_path):
    for annotation in calls.rglob("*.rttm"):
        annotation.unlink()
    room, speaker = (
        prepare_vap(corpus=calls, setup=setup, frontend="mel", overrides=TINY_VAP) for setup in ("room", "speaker")
    )
    assert not room.problems and [path.read_text() for path in room.manifests] == [
        path.read_text() for path in speaker.manifests
    ]
    assert all(path.read_text() for path in room.manifests)


def test_the_explorer_shows_the_room_from_above(model):
    view = explore_turns("nowhere", model, recording=CALL).view
    view.timeline.cursor = 30
    shown = view.panels[room_panel].value
    turns = model.predict(next(stage(CALL, RoomSettings().test, "test")[0]).T, 16_000)
    for talker, azimuth in enumerate(turns.azimuth_deg[30 * 25 - 1]):
        assert f"talker {talker} at {azimuth:.0f}°" in shown


def test_a_cross_validation_pools_the_tracking_of_all_its_calls(tmp_path):
    choices = {"setup": "room", "frontend": "mel", "runs": tmp_path, "overrides": TINY_VAP | {"vap.max_steps": 1}}
    result = cross_validate("rooms", folds=2, cv_splits="val+test", **choices)
    first, second = sorted(run.metrics["tracking/right_talker"] for run in result.runs)
    assert first < result.metrics["tracking/right_talker"] < second


@pytest.mark.parametrize("omni", [False, True])
def test_a_recording_tracked_by_the_minute_is_tracked_as_a_whole(tmp_path, omni):
    field = np.tile(next(stage(CALL, RoomSettings().test, "val")[0]), 3)[:, : 65 * 16_000 + 100]
    soundfile.write(tmp_path / "long.wav", field.T, 16_000, "FLOAT")
    call = replace(CALL, audio=tmp_path / "long.wav", info=audio_info(tmp_path / "long.wav"))
    (tracked,) = track_calls([call], Staging(), "test", omni)
    whole = Tracker()(field[:, :-100])
    np.testing.assert_allclose(tracked.read(), field[:1, :-100].T if omni else whole.audio, atol=1e-3)
    np.testing.assert_allclose(tracked.tracks.azimuth_deg, whole.azimuth_deg, atol=1e-3)


@pytest.mark.parametrize("extra", [0, 1, 777])
def test_a_talker_who_begins_at_the_end_of_a_block_has_the_usual_level(tmp_path, extra):
    late = max((0, 1), key=lambda talker: CALL.speech[talker].min())
    seconds = int(CALL.speech[late].min()) + 2
    delay = round((seconds - 0.03 - CALL.speech[late].min()) * 8000)
    samples = np.pad(CALL.read(), [(delay, 0), (0, 0)])[: 3 * seconds * 8000 + extra]
    soundfile.write(path := tmp_path / "late.wav", samples, 8000)
    call = replace(CALL, audio=path, info=audio_info(path), speech=tuple(one + delay / 8000 for one in CALL.speech))
    field = np.concatenate([*stage(call, Staging(measured=1), "val", seconds)[0]], axis=1)
    start, stop = (call.speech[late][0] * 16_000).astype(int)
    assert field.shape == (4, 2 * len(samples)) and np.abs(field).max() < 1
    assert abs(20 * np.log10(field[0, start:stop].std() / 0.03)) < 6


def test_a_recording_in_the_home_folder_is_found(model, field, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    soundfile.write(tmp_path / "room.wav", field.T[:16_000], 16_000)
    assert len(model.predict("~/room.wav")) == 25
