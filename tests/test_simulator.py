import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import fftconvolve

from spatial_vap.core.files import sample_data
from spatial_vap.core.messages import InputError
from spatial_vap.spatial.foa import rotation, to_vector, turn
from spatial_vap.spatial.rooms import Room, image_sources, reflections, render_source
from spatial_vap.spatial.simulator import SceneSettings, Simulator, simulated_room
from spatial_vap.spatial.sounds import SPLITS

HISS = np.random.default_rng(0).normal(0, 0.1, 50_000).astype(np.float32)
LONE = {"sources": (1, 1), "measured": 0, "snr_db": (100, 100)}


@pytest.fixture(scope="module")
def simulators():
    return {split: Simulator(SceneSettings(), split, 0) for split in SPLITS}


def intensity_errors(field, source):
    """Degrees between each active frame's plain intensity vector and its label, without the package's geometry."""
    w, y, z, x = field.astype(float).reshape(4, -1, 1600)
    ix, iy, iz = (w * x).sum(1), (w * y).sum(1), (w * z).sum(1)
    azimuth, elevation = np.arctan2(iy, ix), np.arctan2(iz, np.hypot(ix, iy))
    told_azimuth, told_elevation = np.radians(source.azimuth_deg), np.radians(source.elevation_deg)
    cosine = np.sin(elevation) * np.sin(told_elevation)
    cosine += np.cos(elevation) * np.cos(told_elevation) * np.cos(azimuth - told_azimuth)
    return np.degrees(np.arccos(cosine.clip(-1, 1)))[source.active & (w.var(1) > 1e-4 * w.var(1).max())]


@pytest.mark.parametrize("moving", [0, 1])
def test_direct_sound_points_at_its_label(moving):
    simulator = Simulator(SceneSettings(**LONE, moving=moving, rt60=(0.01, 0.01)), "valid", 0)
    for scene, field in map(simulator.render, range(60)):
        assert scene.sources[0].moving == bool(moving)
        assert intensity_errors(field, scene.sources[0]).max() < 2
    matrix = rotation(70, 25, mirror=True)
    assert intensity_errors(turn(field, matrix), scene.turned(matrix).sources[0]).max() < 2


def test_the_first_arrival_in_a_live_room_points_at_the_source():
    rng = np.random.default_rng(0)
    for _ in range(20):
        position = rng.normal(0, 2, 3)
        w, y, z, x = render_source(np.eye(1, 1600)[0], position, Room.random(rng))[:, 0]
        np.testing.assert_allclose(np.array([x, y, z]) / w**2, position, atol=1e-3)


def test_measured_scenes_point_at_their_labels_all_around():
    simulator = Simulator(SceneSettings(**LONE | {"measured": 1}), "valid", 0)
    rendered = [simulator.render(index) for index in range(30)]
    assert np.median([np.median(intensity_errors(field, scene.sources[0])) for scene, field in rendered]) < 15
    assert len({scene.sources[0].azimuth_deg[0] // 90 for scene, _ in rendered}) == 4


def test_first_images_mirror_the_source_in_the_six_walls():
    images, orders = image_sources(Room((6, 5, 3), (2, 2, 1)), np.array([1, 0.5, 0.25]), 20)
    walls = [(-5, 0.5, 0.25), (7, 0.5, 0.25), (1, -4.5, 0.25), (1, 5.5, 0.25), (1, 0.5, -2.25), (1, 0.5, 3.75)]
    assert set(map(tuple, images[orders == 1].round(6))) == set(walls)


@pytest.mark.parametrize("samples", [100, 16_000, 16_700, 50_000])
def test_blocks_add_up_to_one_convolution(samples):
    position, room = to_vector(30, 10), Room()
    wet = render_source(HISS[:samples], position, room) - render_source(HISS[:samples], position, None)
    np.testing.assert_allclose(
        wet, fftconvolve(reflections(room, position), HISS[None, :samples])[:, :samples], atol=1e-5
    )


def test_distance_is_heard_in_the_direct_to_reverberant_ratio():
    room = Room((10, 9, 4), (5, 4, 1.5), rt60=0.5)
    ratios = [-10 * np.log10((reflections(room, d * to_vector(20, 0))[0] ** 2).sum() * d**2) for d in (0.5, 1, 2, 4)]
    np.testing.assert_allclose(np.diff(ratios), -6, atol=1.5)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(SPLITS), st.integers(0, 10**9))
def test_scenes_are_well_formed(simulators, split, index):
    scene, field = simulators[split].render(index)
    assert field.dtype == np.float32 and field.shape == (4, round(scene.seconds * 16_000))
    assert 0.03 < np.abs(field).max() < 0.71 and 3 <= scene.seconds <= 8
    assert 1 <= len({source.label for source in scene.sources}) == len(scene.sources) <= 4
    for source, drawn in zip(scene.sources, simulators[split].draw(index).sources, strict=True):
        assert np.flatnonzero(source.active).tolist() == list(range(round(source.start * 10), round(source.end * 10)))
        assert simulators[split].classes[source.class_id] == source.label
        assert (source.text is not None) == (source.label == "speech")
        assert (drawn.start, drawn.recording) == (source.start, source.recording)
        np.testing.assert_array_equal(drawn.position, source.position)


def test_sources_are_heard_when_their_labels_say():
    simulator = Simulator(SceneSettings(**LONE, moving=0, rt60=(0.01, 0.01)), "valid", 1)
    for scene, field in map(simulator.render, range(60)):
        energy, active = field[0].reshape(-1, 1600).var(1), scene.sources[0].active
        heard = energy > 2e-5 * energy.max()
        assert not heard[~active].any() and heard[active][[0, -1]].all()
        assert np.diff(np.flatnonzero(heard)).max(initial=0) <= 4


def test_scenes_repeat_across_threads_and_instances(simulators):
    again = Simulator(SceneSettings(), "train", 0)
    with ThreadPoolExecutor(3) as pool:
        for index, (_, field) in enumerate(pool.map(again.render, range(6))):
            np.testing.assert_array_equal(field, simulators["train"].render(index)[1])
    others = [
        Simulator(SceneSettings(), "train", 1),
        Simulator(SceneSettings(moving=0), "train", 0),
        simulators["test"],
    ]
    assert again.fingerprint == simulators["train"].fingerprint
    assert len({each.fingerprint for each in (again, *others)}) == 4


def test_splits_share_classes_but_no_recording_or_room(simulators):
    def sources(simulator):
        recordings = {sound.recording for sounds in simulator.sounds.values() for sound in sounds}
        rooms = {simulated_room(simulator.settings, simulator.split, number).size for number in range(200)}
        return recordings | set(simulator.responses) | rooms

    for one, other in itertools.combinations(simulators.values(), 2):
        assert one.classes == other.classes and not sources(one) & sources(other)


def test_classes_and_directions_are_even(simulators):
    sources = [source for index in range(800) for source in simulators["valid"].draw(index).sources]
    for counts in (Counter(each.label for each in sources), Counter(each.azimuth_deg[0] // 45 for each in sources)):
        assert max(counts.values()) < 1.4 * min(counts.values())
    assert {np.sign(each.distance_m[-1] - each.distance_m[0]) for each in sources if each.moving} == {-1, 0, 1}


def test_the_sample_data_stays_small():
    assert sum(path.stat().st_size for path in sample_data("").rglob("*") if path.is_file()) < 19_500_000


@pytest.fixture
def folder(tmp_path):
    for label, take in itertools.product(("Door_bell", "tap"), range(3)):
        (tmp_path / label).mkdir(exist_ok=True)
        soundfile.write(tmp_path / label / f"{take}.WAV", HISS[: 2 * (700 + 9000 * take)].reshape(-1, 2), 44_100)
    (tmp_path / "tap" / "._0.wav").write_bytes(b"not audio")
    return tmp_path


def test_a_folder_of_labels_is_split_by_recording(folder):
    own = [Simulator(SceneSettings(sounds=folder, sources=(2, 2)), split, 0) for split in SPLITS]
    assert own[0].classes == ["door bell", "tap"]
    assert len({source.recording for each in own for source in each.render(0)[0].sources}) == 6
    with pytest.raises(InputError, match="too few for 4"):
        Simulator(SceneSettings(sounds=folder))


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_indexes_as_spreadsheets_save_them(folder, separator):
    lines = ["Audio|Label|Split|Text", "", 'tap\\2.WAV|speech|Val|"well, hello"', "|||"]
    (folder / "index.csv").write_bytes("\r\n".join(lines).replace("|", separator).encode("utf-8-sig"))
    assert Simulator(SceneSettings(sounds=folder, **LONE), "valid").render(0)[0].sources[0].text == "well, hello"


@pytest.mark.parametrize(
    "index, message",
    [
        ("audio,label", "lists nothing"),
        ("audio,kind\ntap/0.WAV,tap", "no label column"),
        ("audio,label\ntap/0.WAV,", "line 2 has no label"),
        ("audio,label\ntap/9.WAV,tap", "line 2.*not a file"),
        ("audio,label,text\ntap/0.WAV,speech,well, hello", "double quotes"),
        ("audio,label,split\ntap/0.WAV,tap,eval", "no split 'eval'"),
        ("audio,label,split\ntap/0.WAV,tap,test", "no 'tap' for the train split"),
        ("audio,label,split\ntap/0.WAV,tap,train\ntap/0.WAV,tap,test", "line 3.*two splits"),
        ("audio,label,channel\ntap/0.WAV,tap,3", "from 1 to 2"),
    ],
)
def test_bad_indexes_are_refused(folder, index, message):
    (folder / "index.csv").write_text(index)
    with pytest.raises(InputError, match=message):
        Simulator(SceneSettings(sounds=folder, **LONE))


def test_own_responses_keep_their_elevation_and_lose_their_delay(tmp_path):
    response = np.zeros((8000, 4))
    response[4000] = [0.5, 0.5 * np.cos(np.pi / 6), 0.25, 0]
    soundfile.write(tmp_path / "left.wav", response, 16_000, "FLOAT")
    (tmp_path / "index.csv").write_text("audio,azimuth_deg,elevation_deg,distance_m\nleft.wav,90,30,2")
    own = SceneSettings(**LONE | {"measured": 1}, responses=tmp_path)
    scene, field = Simulator(own).render(0)
    assert intensity_errors(field, scene.sources[0]).max() < 0.1
    assert np.abs(field[0, : round(scene.sources[0].start * 16_000) + 1600]).max() > 1e-4
    with pytest.raises(InputError, match="no room for the test split"):
        Simulator(own, "test")


@pytest.mark.parametrize("values", [{"seconds": [8, 3]}, {"sources": [1, 5]}, {"distance_m": [0, 1]}, {"moving": 2}])
def test_bad_settings_are_refused(values):
    with pytest.raises(InputError, match=next(iter(values))):
        SceneSettings.parse(values)
