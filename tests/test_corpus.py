from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap.core.audio import AudioInfo
from spatial_vap.core.messages import InputError
from spatial_vap.vap.annotations import read_annotation
from spatial_vap.vap.corpus import Corpus, Recording, load_corpus, require_channels

RTTM = "SPEAKER call 2 0.5 0.25 <NA> <NA> a <NA> <NA>\nSPEAKER call 1 0.1 0.2 <NA> <NA> b <NA> <NA>\n"


def write_call(path, channels=2, samples=8000, text=RTTM):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.zeros((samples, channels)), 8000)
    path.with_suffix(".rttm").write_text(text)


def calls(pairs, prefix=""):
    speech, info = (np.zeros((0, 2)),) * 2, AudioInfo(8000, 2, 8000)
    return [Recording(f"{prefix}{n}", Path(), info, speech, (f"s{a}", f"s{b}"), True) for n, (a, b) in enumerate(pairs)]


def carve(**splits):
    return Corpus("calls", Path("calls"), splits, "RTTM annotations").for_training()


def ids(corpus):
    return {name: [recording.id for recording in split] for name, split in corpus.splits.items()}


@pytest.mark.parametrize(
    "text",
    [
        RTTM,
        "\ufeff" + RTTM.replace("\n", "\r\n\r\n"),
        RTTM.replace(" ", "\t").lower(),
        RTTM.replace(" <NA> <NA>\n", "\r"),
        RTTM.replace("call 1", "call 0").replace("call 2", "call 1"),
        ";; comment\nSPKR-INFO call 1 <NA> <NA> <NA> unknown c <NA> <NA>\n" + RTTM,
    ],
)
def test_rttm_as_people_save_it(tmp_path, text):
    (path := tmp_path / "call.RTTM").write_bytes(text.encode())
    found = read_annotation(path)
    assert found.by_channel and found.speakers == ("b", "a")
    assert [row.tolist() for row in found.speech] == [[[0.1, 0.3]], [[0.5, 0.75]]]


@pytest.mark.parametrize(
    ("text", "speakers"),
    [
        (RTTM.replace("call 2", "call 1"), ("a", "b")),
        (RTTM + RTTM.replace("call 2", "call 1"), ("a", "b")),
        (RTTM.splitlines()[0], ("a", "")),
    ],
)
def test_channels_that_do_not_tell_speakers_apart(tmp_path, text, speakers):
    write_call(tmp_path / "call.wav", text=text)
    write_call(tmp_path / "other.wav")
    recordings = load_corpus(tmp_path).splits["all"]
    assert recordings[0].speakers == speakers and recordings[0].speech[0][0].tolist() == [0.5, 0.75]
    with pytest.raises(InputError, match="separate channels"):
        require_channels(recordings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RTTM + RTTM.replace(" a ", " c "), "line 3: more than two speakers"),
        (RTTM.replace("0.25", "0,25"), "line 1: the duration '0,25' is not a number"),
        (RTTM.replace("0.1", "nan"), "line 2: the start 'nan'"),
        (RTTM.replace("0.25", "-1"), "line 1: .* negative"),
        (RTTM.replace("call 1", "other 1"), "line 2: a second recording"),
        (RTTM.replace(" ", ","), "line 1 is not RTTM"),
        (RTTM.replace(" a ", " first speaker "), "line 1 is not RTTM"),
        ("\n", "no speech"),
    ],
)
def test_bad_rttm(tmp_path, text, cause):
    (path := tmp_path / "call.rttm").write_text(text)
    with pytest.raises(InputError, match=f"call.rttm.*{cause}"):
        read_annotation(path)


def test_folder_layout(tmp_path, capsys):
    for name in ("Train/x/a.1.WAV", "Train/y/a.1.ogg", "DEV/a.flac", "test/a.aiff", "extra/a.wav", ".trash/a.wav"):
        write_call(tmp_path / name)
    for name in ("test/._a.aiff", "test/a.json", "index.csv"):
        (tmp_path / name).write_text("not audio")
    (tmp_path / "test" / "again").symlink_to(tmp_path)
    assert ids(load_corpus(tmp_path)) == {"train": ["Train/x/a.1", "Train/y/a.1"], "val": ["DEV/a"], "test": ["test/a"]}
    assert "Leaving out extra in" in capsys.readouterr().err
    assert ids(load_corpus(tmp_path / "Train")) == {"all": ["x/a.1", "y/a.1"]}


def test_all_problems_are_reported_together(tmp_path):
    train = tmp_path / "train"
    for name in ("damaged.wav", "unlabelled.wav", "lost.wav", "twice.wav", "twice.flac", "../stray.wav"):
        write_call(train / name)
    write_call(train / "empty.wav", samples=0)
    write_call(train / "three.wav", channels=3)
    write_call(train / "long.wav", text=RTTM.replace("0.25", "250"))
    (train / "damaged.wav").write_text("not audio")
    (train / "unlabelled.rttm").unlink()
    (train / "lost.wav").unlink()
    with pytest.raises(InputError, match="8 problems") as error:
        load_corpus(tmp_path)
    for cause in (
        "as audio",
        "no annotation",
        "no audio",
        "share a stem",
        "beside the",
        "is empty",
        "3 channels",
        "250.5 s",
    ):
        assert cause in str(error.value)


def test_missing_and_empty_folders(tmp_path):
    for folder, cause in ((tmp_path, "no recordings"), (tmp_path / "absent", "Cannot read the folder")):
        with pytest.raises(InputError, match=cause):
            load_corpus(folder)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=3, max_size=50))
def test_carving_is_a_partition_that_ignores_order(pairs):
    recordings = calls(pairs)
    corpus = carve(all=recordings)
    assert list(corpus.splits) == ["train", "val", "test"] and all(corpus.splits.values())
    assert sorted(sum(ids(corpus).values(), [])) == sorted(recording.id for recording in recordings)
    assert ids(carve(all=recordings[::-1])) == ids(corpus) == ids(corpus.for_training())
    if corpus.split_by == "speaker":
        assert corpus.summary().speakers.sum() == len(set(np.ravel(pairs)))


def test_a_large_corpus_holds_out_a_tenth_twice():
    corpus = carve(all=calls((2 * n, 2 * n + 1) for n in range(11_700)))
    assert corpus.split_by == "speaker" and corpus.summary().recordings.tolist() == [9360, 1170, 1170]


def test_linked_calls_are_split_by_call_and_given_splits_are_kept(capsys):
    test = calls([(7, 8)], "test/")
    corpus = carve(train=calls([(0, 1)] * 2), test=test)
    assert corpus.split_by == "call" and "by call" in capsys.readouterr().err
    assert corpus.splits["test"] == test and len(corpus.splits["val"]) == 1


def test_too_little_to_train_on():
    with pytest.raises(InputError, match="too few"):
        carve(all=calls([(0, 1), (2, 3)]))
    with pytest.raises(InputError, match="nothing to train on"):
        carve(test=calls([(0, 1)] * 5))
