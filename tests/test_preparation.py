import json
import os
import shutil

import pytest
from conftest import TINY_VAP

from spatial_vap import InputError, load_corpus, prepare_vap
from spatial_vap.cli import main
from spatial_vap.vap import features
from spatial_vap.vap.events import find_events

RECIPE = TINY_VAP | {"vap.noisy_share": 0.5, "vap.bandwidth_hz": "auto", "vap.gain_control": True}


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """An empty cache, and a function that tells when each of its entries was written."""
    monkeypatch.setenv("SPATIAL_VAP_CACHE", str(cache := tmp_path / "cache"))
    return lambda: {path: path.stat().st_mtime_ns for path in cache.rglob("*.safetensors")}


@pytest.fixture
def prepare(calls):
    fixed = {"corpus": calls, "frontend": "mel", "accelerator": "cpu", "overrides": RECIPE}
    return lambda **choices: prepare_vap(**fixed | choices)


@pytest.mark.parametrize("choices", [{}, {"setup": "speaker", "frame_hz": 12.5}])
def test_training_afterwards_encodes_nothing(prepare, train_tiny, entries, choices):
    assert not prepare(**choices).problems
    before = entries()
    train_tiny(RECIPE, **choices)
    assert len(before) == 5 and entries() == before  # two training copies, val, test and the probe


def test_unannotated_calls_are_detected_once(prepare, train_tiny, calls, entries):
    for path in calls.rglob("*.rttm"):
        path.unlink()
    prepared = prepare()
    assert not prepared.problems and prepared.summary.shifts.all()
    before = entries()
    train_tiny(RECIPE)
    assert entries() == before


def test_shards_add_up(prepare, entries):
    shards = [prepare(shard=f"{index}/2") for index in range(2)]
    before, whole = entries(), prepare()
    assert entries() == before and not shards[0].manifests and len(whole.manifests) == 3
    assert (shards[0].summary + shards[1].summary).equals(whole.summary)


def test_two_processes_do_the_work_of_one(prepare, entries):
    parallel = prepare(devices=2)
    before, alone = entries(), prepare()
    assert entries() == before and parallel.manifests == alone.manifests and parallel.summary.equals(alone.summary)


def test_an_interrupted_job_keeps_its_work(prepare, entries, monkeypatch):
    encode = features.encode_blocks

    def encode_two(*arguments):
        if len(entries()) == 3:
            raise KeyboardInterrupt
        return encode(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(features, "encode_blocks", encode_two)
        prepare()
    before = entries()
    prepare()
    assert before.items() < entries().items() and len(entries()) == 5


def test_manifests_list_upstreams_events_and_leave_the_corpus_alone(prepare, calls):
    files = set(calls.rglob("*"))
    lines = [line.split() for line in prepare().manifests[-1].read_text().splitlines()]
    events = find_events(load_corpus(calls).splits["test"][0], "upstream")
    assert lines and [(float(line[3]), line[9]) for line in lines] == list(zip(events.start, events.label, strict=True))
    assert lines[0][:3] == ["-", "test", "test"] and set(calls.rglob("*")) == files


def test_other_manifests_are_replaced_only_on_request(prepare, tmp_path):
    path = prepare(out=tmp_path / "out").manifests[-1]
    text = path.read_text()
    path.write_bytes(reordered := "\r\n".join(text.splitlines()[::-1]).encode())
    prepare(out=path.parent)
    assert path.read_bytes() == reordered
    path.write_text("mine")
    with pytest.raises(InputError, match="test_events.txt lists other events"):
        prepare(out=path.parent)
    assert path.read_text() == "mine"
    prepare(out=path.parent, overwrite=True)
    assert path.read_text() == text


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("cache", ["on", "off"])
def test_every_problem_is_reported(calls, capsys, monkeypatch, cache, threads):
    monkeypatch.setattr(features, "loader_threads", lambda device: threads)  # a GPU has several
    for name in ("cut", "again"):
        for suffix in (".flac", ".rttm"):
            shutil.copy(calls / "val" / f"val{suffix}", calls / "test" / f"{name}{suffix}")
    os.truncate(calls / "test" / "cut.flac", 50_000)
    for number in range(25):
        shutil.copy(calls / "val" / "val.rttm", calls / "train" / f"lone{number}.rttm")
    options = ["--frontend", "mel", "--set", "vap.speeds=[1]", "--set", f"cache={cache}", "--config", "sample"]
    assert main(["vap", "prepare", str(calls), *options]) == 2
    report = capsys.readouterr().err
    assert "27 problems" in report and "cut.flac" in report and "again.flac" in report and report.count("lone") >= 25


def test_the_preset_is_chosen_despite_problems(prepare, calls):
    shutil.copy(calls / "val" / "val.rttm", calls / "train" / "lone.rttm")
    assert "lone.rttm" in prepare().problems[0]


def test_a_corpus_for_testing_only(calls, capsys):
    shutil.rmtree(calls / "train")
    assert main(["vap", "prepare", str(calls), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["splits"]) == ["val", "test"] and result["cache"] is None and len(result["manifests"]) == 2


@pytest.mark.parametrize("shard", ["2/2", "1", "0/0", "-1/2", "a/b"])
def test_a_bad_shard(prepare, shard):
    with pytest.raises(InputError, match="is not a shard"):
        prepare(shard=shard)
