import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap.core.messages import InputError
from spatial_vap.spatial.dataset import read_clips, read_records, read_tracks, read_vocabulary
from spatial_vap.spatial.simulation import SimulationSettings, simulate
from spatial_vap.spatial.simulator import Simulator
from spatial_vap.spatial.sounds import SPLITS

SMALL = SimulationSettings.parse(
    {"scenes": {"train": 8, "valid": 2, "test": 3}, "scene": {"rooms": 2}, "test_measured": 1}
)


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def records(path):
    return [record for _, record in read_records(path)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return simulate(SMALL, out=tmp_path_factory.mktemp("scenes"))


@pytest.mark.parametrize("split", SPLITS)
def test_the_files_hold_what_was_simulated(made, split):
    simulator, classes = SMALL.simulator(split), read_vocabulary(made.path)
    clips, metadata = read_clips(made.path, split), records(made.path / "metadata" / f"{split}.jsonl")
    assert classes == list(simulator.classes) and len(clips) == made.scenes[split]
    for index, clip in enumerate(clips):
        scene, field = simulator.render(index)
        samples, rate = soundfile.read(clip.audio)
        assert (rate, soundfile.info(clip.audio).subtype, len(samples)) == (16000, "PCM_16", round(clip.seconds * rate))
        assert np.abs(samples.T - field).max() < 1e-4
        whole = read_tracks(clip.annotation, scene.frames, len(classes))
        assert whole.active.sum() == sum(source.active.sum() for source in scene.sources)
        for source, entry in zip(scene.sources, metadata[index]["sources"], strict=True):
            truth = read_tracks(made.path / entry["source_trajectory_csv_path"], scene.frames, len(classes))
            assert [classes[row] for row in truth.class_id] == [source.label] == [entry["label"]]
            assert np.array_equal(truth.active[0], source.active)
            assert np.allclose(truth.direction[truth.active], source.direction[source.active], atol=2e-3)
            assert np.allclose(truth.distance_m[truth.active], source.distance_m[source.active], atol=6e-3)
            assert split != "test" or not source.elevation_deg.any()


def test_questions_have_their_own_ids_and_find_their_audio(made):
    found = [record for split in SPLITS for record in records(made.path / "qa" / f"{split}.jsonl")]
    assert len({r["qa_id"] for r in found}) == len({r["pair_id"] for r in found}) == sum(made.questions.values()) > 50
    assert all(r["audio_path"].startswith("audio/") and (made.path / r["audio_path"]).is_file() for r in found)
    assert "ESC" in json.dumps(json.loads((made.path / "manifest.json").read_text())["credits"])


def test_an_interrupted_dataset_is_finished_to_the_same_bytes(made, tmp_path, monkeypatch):
    render, rendered = Simulator.render, []

    def fail_once(self, index):
        rendered.append(index)
        if index == 5 and rendered.count(5) == 1:
            raise KeyboardInterrupt
        return render(self, index)

    monkeypatch.setattr(Simulator, "render", fail_once)
    with pytest.raises(KeyboardInterrupt):
        simulate(SMALL, out=tmp_path)
    assert not (tmp_path / "manifest.json").exists()
    with pytest.raises(InputError, match="settings.seed"):
        simulate(SMALL, out=tmp_path, seed=1)
    (tmp_path / "audio/train/.0123456789ab.partial.wav").write_text("left by a killed process")
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    simulate(SMALL, out=tmp_path)
    simulate(SMALL, out=tmp_path)
    assert contents(tmp_path) == contents(made.path) and len(rendered) == 13 + 1


def test_jobs_share_one_cached_dataset(private_cache):
    def job(seed):
        return simulate(SMALL, scenes={"train": 2, "valid": 0, "test": 0}, questions_per_scene=0, seed=seed)

    with ThreadPoolExecutor(3) as pool:
        first, second, other = pool.map(job, [0, 0, 1])
    assert first == second and first.path != other.path and first.path.parent == private_cache / "scenes-1"
    assert first.questions == {"train": 0}


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "unfinished.json"])
def test_foreign_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match="new or empty folder"):
            simulate(SMALL, out=out)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"tasks": {"multihop": 1}}, "Did you mean multi_hop"),
        ({"tasks": {"multi_hop": 0}}, "weight above 0"),
        ({"tasks": {"multi_hop": -1}}, "tasks.multi_hop"),
        ({"scenes": {"val": 1}}, "Did you mean valid"),
        ({"scenes": dict.fromkeys(SPLITS, 0)}, "0 scenes"),
        ({}, "GB free"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, monkeypatch, choices, message):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10_000))
    with pytest.raises(InputError, match=message):
        simulate(SMALL, out=tmp_path, **choices)
    assert not contents(tmp_path)


def test_a_users_task_is_asked(tmp_path, monkeypatch):
    (tmp_path / "our_questions").mkdir()
    (tmp_path / "our_questions/rooms.py").write_text(
        "from spatial_vap.spatial.questions import Question, Task\n"
        "task = Task('which_room', lambda scene, rng: Question('Which room?', scene.room, scene.room))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    chosen = SimulationSettings.parse(SMALL.model_dump() | {"tasks": {"our_questions.rooms:task": 1}})
    made = simulate(chosen, out=tmp_path / "out", **{"scenes.valid": 0, "scenes.test": 0})
    assert [record["task_name"] for record in records(made.path / "qa/train.jsonl")] == ["which_room"] * 8


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers())), st.sampled_from(["\n", "\r\n", "\r", "\n \n"]))
def test_records_read_alike_in_every_container(tmp_path_factory, values, ending):
    folder = tmp_path_factory.mktemp("records")
    files = {"a.jsonl": ending.join(json.dumps(value, ensure_ascii=False) for value in values)}
    files |= {f"{index}.json": json.dumps(v) for index, v in enumerate([values, {"records": values}, {"data": values}])}
    for name, text in files.items():
        (folder / name).write_bytes(text.encode("utf-8-sig"))
        assert records(folder / name) == values


def test_bad_metadata_is_reported_together_by_line(made, tmp_path):
    root = shutil.copytree(made.path, tmp_path / "copy")
    read_clips(root, "train")[1].audio.unlink()
    with (root / "metadata/train.jsonl").open("a") as file:
        file.write('{"audio": \n\n{"audio": "a.wav"}\n[]\n')
    with pytest.raises(InputError, match=r"(?s)4 problems.*line 2: .*missing.*line 9 .*line 11: .*line 12 "):
        read_clips(root, "train")


@pytest.mark.parametrize(
    "text",
    [
        "0,1,0,90,0,150.5\n",
        "\ufeff0;1;0;90;0;150,5\r\n;;;;;\r\n",
        '\n"0"\t1\t0\t90\t0\t150.5\r',
        "0, 1, 0, 90, 0, 150.5,\n9,0,0,0,0,1,",
    ],
)
def test_annotations_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    truth = read_tracks(tmp_path / "a.csv", 2, 2)
    assert truth.class_id.tolist() == [1] and truth.active.tolist() == [[True, False]]
    assert truth.distance_m[0, 0] == pytest.approx(1.505) and np.allclose(truth.direction[0, 0], [0, 1, 0], atol=1e-6)


def test_an_empty_annotation_is_a_silent_scene(tmp_path):
    (tmp_path / "a.csv").touch()
    assert read_tracks(tmp_path / "a.csv", 5, 2).direction.shape == (0, 5, 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,0,0,10,0", "line 3 should hold six"),
        ("1,2,0,10,0,100", "line 3: the class id"),
        ("-1,0,0,10,0,100", "line 3: frame"),
        ("1,0,0,nan,0,100", "line 3: the azimuth"),
        ("1,0,0,10,120,100", "line 3: the elevation"),
        ("0,0,0,10,0,100", "two rows"),
    ],
)
def test_bad_annotations_name_the_fault(tmp_path, row, message):
    (tmp_path / "a.csv").write_text(f"0,0,0,0,0,100\n\n{row}\n")
    with pytest.raises(InputError, match=message):
        read_tracks(tmp_path / "a.csv", 5, 2)


def test_the_vocabulary_keeps_its_order_and_checks_its_ids(tmp_path):
    path = tmp_path / "so_vocab.csv"
    path.write_text("Final_Label;count;Label_ID\nrain;5;0\n;;\ndog, barking;2;1\n")
    assert read_vocabulary(tmp_path) == ["rain", "dog, barking"]
    path.write_text("label_id,final_label\n1,dog\n0,rain\n")
    with pytest.raises(InputError, match="line 2: label_id should be 0"):
        read_vocabulary(tmp_path)
