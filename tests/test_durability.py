"""Kills, full disks, cut files, edited audio and rival jobs. Each attempt is a process, forked after the imports."""

import errno
import hashlib
import io
import json
import multiprocessing
import os
import random
import resource
import runpy
import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from filelock import FileLock

import spatial_vap as sv
from spatial_vap import InputError
from spatial_vap.cli import main
from spatial_vap.core import audio
from spatial_vap.core.cache import content_hashes, digest, tensor_hash
from spatial_vap.core.files import DRAFTS, load_tensors, read_text, write_text
from spatial_vap.core.runs import RunSettings, hold, open_run
from spatial_vap.room import calls as room_calls
from spatial_vap.spatial import hearing
from spatial_vap.spatial.qa_data import read_questions
from spatial_vap.vap import detection, features
from spatial_vap.vap.cpc import CPC_URL

STORED = Path(__file__).with_name("stored")
MAKE = runpy.run_path(str(STORED / "make.py"))
TINY = {"frontend": "mel", "overrides": MAKE["VAP"], "accelerator": "cpu"}
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *(f"spatial_vap.{name}" for name in ("vap.cross_validation", "vap.preparation", "spatial.qa_training")),
        *("spatial_vap.room.extension", "lightning_fabric.loggers", "torch.utils.tensorboard", "torch._dynamo"),
        *("peft", "pytest", "sklearn.linear_model", "sklearn.metrics", "transformers.models.qwen2.modeling_qwen2"),
    ]
)


def qa(inputs):
    parts = {"base": str(inputs / "base"), "beats_checkpoint": str(inputs / "encoder"), "qa_root": inputs / "scenes"}
    sv.train_spatial_qa(config=inputs / "qa" / "settings.yaml", name="job", runs="out", max_new_tokens=2, **parts)


def generate(inputs, **options):
    parts = {"base": str(inputs / "base"), "qa_root": inputs / "scenes", "output_dir": "out", "accelerator": "cpu"}
    return sv.generate_predictions(inputs / "qa", split="train", batch_size=1, max_new_tokens=3, **parts | options)[0]


JOBS = {
    "vap": lambda inputs: sv.train_vap(name="job", runs="out", corpus=inputs / "calls", **TINY),
    "encoder": lambda inputs: sv.train_spatial_encoder(
        config=inputs / "encoder" / "settings.yaml", name="job", runs="out", data=inputs / "scenes"
    ),
    "qa": qa,
    "prepare": lambda inputs: sv.prepare_vap(corpus=inputs / "calls", out="out", **TINY),
    "generate": generate,
    "folds": lambda inputs: sv.cross_validate("job", folds=3, runs="out", corpus=inputs / "calls", **TINY),
}


def kill(event):
    os.kill(os.getpid(), signal.SIGKILL)


def no_space(event):
    if event == "open":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def no_growth(event):
    """The system itself cuts writes short, so that native code meets the fault too."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))


def work(job, inputs, place, moment, fault, report):
    """Run `job` in `place`. From its `moment`th change to a file there, `fault` comes before each."""
    os.chdir(place)
    os.environ["SPATIAL_VAP_CACHE"], sys.stderr, sys.dont_write_bytecode = "cache", io.StringIO(), True
    torch.set_num_threads(1)
    changes = []

    def watch(event, arguments):
        writes = event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove")) and Path(
            os.fsdecode(arguments[0])
        ).absolute().is_relative_to(place):
            changes.append(event)
            if fault and len(changes) > moment:
                fault(event)

    sys.addaudithook(watch)
    try:
        JOBS[job](inputs)
        report.send(len(changes))
    except (InputError, OSError) as error:
        report.send(str(error))
    except Exception as error:
        report.send(RuntimeError(repr(error)))


def start(job, inputs, place, moment=0, fault=None):
    """Start an attempt. The function returned waits for its count of changes, its message, or None if it was killed."""
    place.mkdir(exist_ok=True)
    ours, theirs = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=work, args=(job, inputs, place.resolve(), moment, fault, theirs), daemon=True)
    process.start()

    def wait():
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        if isinstance(outcome := None if process.exitcode else ours.recv(), Exception):
            raise outcome
        return outcome

    return wait


def described(value):
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return tensor_hash({"": value}) if isinstance(value, torch.Tensor) else value


def contents(place):
    """Every result and cached feature, but for the files that hold a time, their own path or the hash of a pickle."""
    skipped = (".*", "events.out.*", "provenance.json", "score_result.json", "generation.json", "hashes-1.*")
    return {
        str(path.relative_to(place)): described(load_tensors(path))
        if path.suffix in (".ckpt", ".pt")
        else hashlib.sha256(path.read_bytes()).hexdigest()
        for path in place.rglob("*")
        if path.is_file() and not any(map(path.match, skipped))
    }


def cut(path, share=0.5):
    os.truncate(path, int(share * path.stat().st_size))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("durability") / "inputs")
    MAKE["copy_calls"](folder / "calls")
    return folder


@pytest.fixture(scope="module")
def whole(inputs):
    """For a job: the folder of an uninterrupted attempt, its count of changes to files, and its contents."""

    @cache
    def run(job):
        changes = start(job, inputs, place := inputs.with_name(job))()
        assert isinstance(changes, int), changes
        return place, changes, contents(place)

    return run


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPATIAL_VAP_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def finished(whole, here):
    """Copy a finished job, with its cache, into the working folder, and give its contents."""

    def copy(job):
        shutil.copytree(whole(job)[0], here, dirs_exist_ok=True)
        return whole(job)[2]

    return copy


@pytest.mark.parametrize("job", JOBS)
def test_a_job_killed_at_random_moments_ends_as_if_it_never_was(job, inputs, whole, tmp_path):
    _, changes, expected = whole(job)
    for moment in random.Random(job).sample(range(changes), 3 if job == "folds" else 10):
        assert start(job, inputs, place := tmp_path / str(moment), moment, kill)() is None
        assert isinstance(outcome := start(job, inputs, place)(), int), (moment, outcome)
        assert contents(place) == expected, moment


@pytest.mark.parametrize("fault", [no_space, no_growth])
@pytest.mark.parametrize("job", JOBS)
def test_a_full_disk_gives_a_message_and_the_job_goes_on_later(job, fault, inputs, whole, tmp_path):
    _, changes, expected = whole(job)
    moment = random.Random(job + fault.__name__).randrange(changes // 2)
    assert isinstance(start(job, inputs, tmp_path, moment, fault)(), str)
    assert isinstance(outcome := start(job, inputs, tmp_path)(), int), outcome
    assert contents(tmp_path) == expected


def test_a_full_disk_leaves_a_finished_cross_validation_whole(inputs, finished, here):
    expected = finished("folds")
    assert "too large" in start("folds", inputs, here, 4, no_growth)()
    assert contents(here) == expected


@pytest.mark.parametrize("job", ["vap", "prepare", "generate", "folds"])
def test_two_jobs_with_one_name_and_cache_give_one_result(job, inputs, whole, tmp_path):
    outcomes = [wait() for wait in [start(job, inputs, tmp_path) for _ in range(2)]]
    assert all(isinstance(outcome, int) or "Another job" in outcome for outcome in outcomes), outcomes
    assert contents(tmp_path) == whole(job)[2]


@pytest.mark.parametrize(("job", "folder"), [("folds", "out/job"), ("generate", "out/train/best")])
def test_a_folder_in_use_is_left_alone(job, folder, inputs, here):
    with hold(here / folder), pytest.raises(InputError, match="Another job"):
        JOBS[job](inputs)
    assert {path.name for path in (here / folder).iterdir()} <= {".lock"}


def test_a_run_killed_as_it_opened_is_taken_over_but_a_users_file_is_not(here):
    def opened(name):
        with open_run(RunSettings(name=name), "job", "data", "cpu") as run:
            return run

    (opened("killed").path / "settings.yaml").rename("runs/killed/.0123456789ab.partial.yaml")
    assert opened("killed").settings["seed"] == 42 and not list(here.rglob(DRAFTS))
    for name in ("settings.yaml", "provenance.json"):
        write_text(mine := here / "runs" / name / name, "{}")
        with pytest.raises(InputError, match="not a run"):
            opened(name)
        assert read_text(mine) == "{}"


@pytest.mark.parametrize("name", ["best.ckpt", "last.ckpt"])
def test_a_cut_checkpoint_is_refused_with_the_way_on(name, inputs, finished, here):
    expected, run = finished("vap"), here / "out" / "job"
    (run / "metrics.json").unlink()
    cut(run / "checkpoints" / name)
    before = {path: path.read_bytes() for path in run.glob("checkpoints/*")}
    assert f"{name} is damaged" in (message := start("vap", inputs, here)()) and "delete out/job/checkpoints" in message
    assert before == {path: path.read_bytes() for path in run.glob("checkpoints/*")}
    shutil.rmtree(run / "checkpoints")
    start("vap", inputs, here)()
    assert contents(here) == expected


@pytest.mark.parametrize("job", ["vap", "qa"])
def test_cut_features_are_made_again(job, inputs, finished, here):
    expected, scores = finished(job), sv.Run(Path("out/job")).metrics
    shutil.rmtree("out")
    sizes = {path: path.stat().st_size for path in here.glob("cache/features-1/*/*/*.safetensors")}
    for path in sizes:
        cut(path, random.Random(path.name).random())
    start(job, inputs, here)()
    assert sv.Run(Path("out/job")).metrics["val/loss"] == pytest.approx(scores["val/loss"], rel=1e-5)
    still_cut = [path for path, size in sizes.items() if path.exists() and path.stat().st_size < size]
    assert len(still_cut) == (job == "qa")  # the test clip's tokens, which nothing reads
    assert job == "qa" or contents(here) == expected  # a clip that is heard in another batch is rounded otherwise


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_cut_listings_are_never_believed(share, inputs, here):
    sv.load_corpus(inputs / "calls")
    cut(here / "cache" / "hashes-1.sqlite", share)
    with pytest.raises(InputError, match="delete it"):
        sv.load_corpus(inputs / "calls")


def test_cut_event_manifests_in_the_cache_are_written_again(inputs, here):
    manifest = sv.prepare_vap(corpus=inputs / "calls", **TINY).manifests[0]
    expected = manifest.read_text()
    cut(manifest)
    assert sv.prepare_vap(corpus=inputs / "calls", **TINY).manifests[0].read_text() == expected


def simulated():
    scene = {"seconds": (0.8, 0.8), "sources": (1, 1), "rooms": 1}
    return {"scenes": {"train": 2, "valid": 1, "test": 1}, "scene": scene, "questions_per_scene": 1}


def test_a_cut_dataset_in_the_cache_is_simulated_again(here):
    root = sv.simulate(**simulated()).path
    expected = contents(root)
    for pattern in ("audio/test/*", "qa/train.jsonl", "manifest.json"):
        cut(min(root.glob(pattern)))
        assert contents(sv.simulate(**simulated()).path) == expected


def test_a_run_on_simulated_scenes_generates_after_the_cache_is_cleared(inputs, here):
    parts = {"base": str(inputs / "base"), "beats_checkpoint": str(inputs / "encoder"), "simulation": simulated()}
    overrides = {"qa_root": None, "measured_scenes": 0, "end_stage": 1}
    run = sv.train_spatial_qa(
        config=inputs / "qa" / "settings.yaml", name="job", runs="out", overrides=overrides, **parts
    )
    sv.clear_cache()
    (again,) = sv.generate_predictions(run.path, max_new_tokens=6, accelerator="cpu", precision="32-true")
    assert again.read_text() == next(run.path.glob("*/evaluation/test/best/predictions.jsonl")).read_text()


def test_cut_answers_are_made_again_and_cut_predictions_refused(inputs, whole, here):
    start("generate", inputs, here, whole("generate")[1] // 2, kill)()
    cut(here / "out/train/best/parts/0.json")
    assert (path := generate(inputs)).read_bytes() == (whole("generate")[0] / path).read_bytes()
    path.write_text(path.read_text().partition("\n")[0] + "\n")
    with pytest.raises(InputError, match="only 1 of its 6 lines"):
        generate(inputs)


def test_a_cut_int8_graph_is_made_again(inputs, here, monkeypatch):
    from spatial_vap.vap import graph
    from spatial_vap.vap.packing import pack

    model = pack(sv.load_vap(inputs / "vap"), "int8")
    graph.Graph(model)
    (path,) = here.glob("cache/graphs/*")
    stored = path.read_bytes()
    monkeypatch.setattr(graph, "save_graph", lambda step, path: path.write_bytes(stored))
    for share in (0, 0.5, 0.9999):
        cut(path, share)
        assert graph.Graph(model).session.get_outputs() and path.read_bytes() == stored
    assert sv.cache_usage().sizes["graphs"] == len(stored)


def test_a_cut_copy_of_sphere_audio_is_decoded_again(here, monkeypatch):
    samples = np.random.default_rng(0).integers(-9000, 9000, (20_000, 1), dtype=np.int16)
    soundfile.write("plain.wav", samples, 8000)
    fields = "sample_count -i 20000\nchannel_count -i 1\nsample_rate -i 8000\nsample_coding -s7 shorten"
    Path("call.sph").write_text(f"NIST_1A\n   1024\n{fields}\nend_head\n")
    Path("sph2pipe").write_text("#!/bin/sh\ncat plain.wav\n")
    Path("sph2pipe").chmod(0o755)
    monkeypatch.setenv("PATH", str(here), prepend=os.pathsep)
    for share in (0, 0.5, 0.99, 1):
        np.testing.assert_array_equal(audio.read_audio(Path("call.sph"))[0].ravel() * 32768, samples.ravel())
        cut(*here.glob("cache/sphere-1/*"), share)
    assert sv.cache_usage().sizes["decoded audio"]


def write_call(seed):
    """Put other audio under the same name, with the same size and modification time."""
    samples, rate = soundfile.read(sv.load_corpus().splits["val"][0].audio, start=seed * 48_000, frames=48_000)
    Path("calls").mkdir(exist_ok=True)
    soundfile.write("calls/call.wav", samples, rate)
    os.utime("calls/call.wav", (0, 0))
    Path("calls/call.rttm").write_text(
        "".join(f"SPEAKER call {side} {side} 1 <NA> <NA> s{side} <NA> <NA>\n" for side in (1, 2))
    )


def encoded(call):
    heard = features.Features(sv.load_vap(STORED / "vap"), [call])
    heard.prepare()
    return heard.whole(call).numpy().tobytes()


LISTENERS = {
    "features": (encoded, features, "_blocks"),
    "speech": (lambda call: repr(detection.detect_speech([call])), detection, "_listen"),
    "tracks": (
        lambda call: room_calls.track_calls([call], room_calls.RoomSettings().test, "val")[0].tracks.audio.tobytes(),
        room_calls,
        "_track",
    ),
}


@pytest.mark.parametrize("kind", LISTENERS)
def test_a_cache_survives_a_cut_and_audio_that_changes_before_or_during_a_job(kind, here, monkeypatch):
    listen, module, reader = LISTENERS[kind]

    def heard(seed):
        write_call(seed)
        return listen(sv.load_corpus("calls").splits["all"][0])

    first = heard(0)
    assert heard(1) != first
    for path in here.glob("cache/features-1/*/*/*"):
        cut(path)
    read = getattr(module, reader)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while it was being read"):
        patch.setattr(module, reader, lambda *arguments: write_call(1) or read(*arguments))
        heard(0)
    assert heard(0) == first


def test_clips_heard_after_an_interruption_get_the_same_rows(inputs, scenes, here, monkeypatch):
    monkeypatch.setitem(hearing._BATCH_SECONDS, "cpu", 9)
    model, clips = (
        sv.load_spatial_qa(inputs / "qa", "cpu", "32-true", str(inputs / "base")),
        read_questions(scenes, "train", 20).clips,
    )
    ears = hearing.Ears(model.model, model.processor, cache_sound=True, cache_tokens=True)
    ears.prepare(clips)
    expected = contents(here)
    entries = [store.path(clip.key) for clip in hearing._distinct(clips) for store in ears.caches.values()]
    for kept in (1, 2, 5, 8, 14):
        for path in entries[kept:]:
            path.unlink()
        ears.prepare(clips)
        assert contents(here) == expected, kept


def test_a_clip_that_changes_while_it_is_heard_is_not_cached(inputs, here, monkeypatch):
    copy = shutil.copytree(inputs, here / "inputs")
    first, second = sorted(copy.glob("scenes/audio/train/*"))
    read = hearing.read_clip
    monkeypatch.setattr(hearing, "read_clip", lambda *args, **kw: shutil.copy(second, first) and read(*args, **kw))
    with pytest.raises(InputError, match="changed while it was being read"):
        qa(copy)
    assert not list(here.glob("cache/features-1/*/*/*"))


@pytest.mark.parametrize("job", ["vap", "encoder", "qa", "generate", "folds"])
def test_finished_work_refuses_other_audio_under_an_old_name(job, inputs, finished, here):
    expected = finished(job)
    shutil.copytree(inputs, kept := inputs.with_name("kept"))
    try:
        for path in (inputs / "calls/train/train.flac", min(inputs.glob("scenes/audio/train/*"))):
            samples, rate = soundfile.read(path)
            soundfile.write(path, samples / 2, rate)
        message = start(job, inputs, here)()
    finally:
        shutil.rmtree(inputs)
        kept.rename(inputs)
    assert "other questions" in message if job == "generate" else "have changed" in message
    assert contents(here) == expected


def test_the_cache_is_measured_and_cleared_and_other_files_stay(inputs, finished, here, capsys):
    finished("qa")
    sv.simulate(**simulated())
    sv.prepare_vap(corpus=inputs / "calls", **TINY)
    root, key = here / "cache", digest("key")
    for name in (f"models/{CPC_URL.rsplit('/', 1)[1]}", f"features-1/{key}/ab/.0123456789ab.partial.safetensors"):
        write_text(root / name, "ours")
    size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    dataset = next(root.glob("scenes-1/*")).name
    mine = ["notes.txt", "models/mine.pt", "graphs/mine.onnx", "events/train_events.txt", f"scenes-1/{dataset}/a.txt"]
    for name in [*mine, f"../elsewhere/ab/{key}.safetensors"]:
        write_text(root / name, "mine")
    (root / "empty").mkdir()
    (root / "features-1" / digest("link")).symlink_to(here / "elsewhere")

    assert main(["cache", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["path"] == str(root) and shown["total_bytes"] == size
    assert all(shown["bytes"][kind] for kind in ("features", "scenes", "events", "downloads", "listings"))
    with FileLock(root / "locks" / f"{key}.lock"):
        assert main(["cache", "--clear"]) == 2 and sv.cache_usage().total == size
    assert main(["cache", "--clear"]) == 0 and "features" in capsys.readouterr().out
    assert {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()} == set(mine)
    assert {path.name for path in root.iterdir()} == {"empty", "features-1", *(name.split("/")[0] for name in mine)}
    assert content_hashes([here / "elsewhere" / "ab" / f"{key}.safetensors"])


def test_looking_at_a_cache_does_not_make_one(here):
    assert sv.cache_usage().total == sv.clear_cache().total == 0 and not list(here.iterdir())
