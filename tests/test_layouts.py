import gzip
import json
import os
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pympi
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from praatio import textgrid

from spatial_vap.core.audio import audio_info, read_audio
from spatial_vap.core.files import sample_data
from spatial_vap.core.messages import InputError
from spatial_vap.vap import telephone
from spatial_vap.vap.activity import merge_intervals, rasterize
from spatial_vap.vap.annotations import read_annotation
from spatial_vap.vap.corpus import load_corpus
from spatial_vap.vap.events import find_events
from spatial_vap.vap.manifests import read_manifest
from spatial_vap.vap.splits import speaker_groups

CALL = sample_data("harper_valley") / "train" / "5718f70f22d6431c.flac"
SAMPLES = read_audio(CALL)[0]
SPEECH = read_annotation(CALL.with_suffix(".rttm")).speech
NAMES = ("zoe", "adam")  # not in alphabetical order, so that sorting by name would swap the channels
TURNS = [(side, start, end) for side in (0, 1) for start, end in SPEECH[side].tolist()]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def sound(path, samples=SAMPLES):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, 8000, format="NIST" if path.suffix.lower() == ".sph" else None)


def rttm(path, tiers):
    line = "SPEAKER call {} {} {:.3f} <NA> <NA> {} <NA> <NA>\n".format
    rows = (line(side + 1, a, b - a, name) for side, (name, spans) in enumerate(tiers.items()) for a, b in spans)
    return write(path.with_suffix(".rttm"), "".join(rows))


def table(path, tiers):
    rows = (f"{name},{side + 1},{a},{b}\n" for side, (name, spans) in enumerate(tiers.items()) for a, b in spans)
    return write(path.with_suffix(".csv"), "speaker,channel,start,end\n" + "".join(rows))


def praat(path, tiers, form="long_textgrid"):
    grid = textgrid.Textgrid()
    for name, spans in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, [(a, b, "né") for a, b in spans], 0, 100))
    grid.save(str(path := path.with_suffix(".TextGrid")), form, includeBlankSpaces=True)
    return path


def elan(path, tiers):
    document = pympi.Elan.Eaf()
    for name, spans in tiers.items():
        document.add_tier(name)
        for a, b in spans:
            document.add_annotation(name, round(1000 * a), round(1000 * b))
    document.to_file(path := path.with_suffix(".eaf"))
    return path


def upstream(root, group="000", name="fe_03_00001"):
    sound(root / f"p1/audio/{group}/{name}.wav")
    for side, spans in zip("AB", SPEECH, strict=True):
        words = (f"{a} {(a + b) / 2} one\n{(a + b) / 2} {b} two\n" for a, b in spans)
        write(root / f"p1/regions_vap/{group}/{name}_{side}_words.txt", "".join(words))


def fisher(root):
    sound(root / "FE_03_P1_SPH1/AUDIO/064/FE_03_06401.SPH")
    lines = "".join(f"{a} {b} {'AB'[side]}: (( so )) [mn]\n\n" for side, a, b in TURNS)
    write(root / "tran/data/trans/064/fe_03_06401.txt", f"# fe_03_06401.sph\n\n0.1 5 A: [noise]\n1 2 B:\n{lines}")
    write(root / "tran/doc/fe_03_p1_calldata.tbl", "CALL_ID,DATE_TIME,APIN,BPIN\n06401,20030101,77,12\n")


def switchboard(root, kind="word"):
    sound(root / "swb1_d1/data/sw02001.sph")
    write(root / "tables/call_con_tab.csv", '2001, "A", 77, 5\n2001, "B", 12, 5\n')
    for side, spans in zip("AB", SPEECH, strict=True):
        lines = "".join(f"u\t{a} {b} [laughter-so]\nu {b} {b + 0.05} [silence]\n" for a, b in spans)
        write(root / f"20/2001/sw2001{side}-ms98-a-{kind}.text", f"u 0 1 [vocalized-noise]\nu 1 2 <b_aside>\n{lines}")


def lhotse(root, cuts=False, kind="file"):
    for side in (0, 1):
        sound(root / f"audio/{side}.wav", SAMPLES[:, side])
    sources = [{"type": kind, "channels": [side], "source": f"audio/{side}.wav"} for side in (1, 0)]
    recording = {"id": "call", "sources": sources, "duration": len(SAMPLES) / 8000}
    turns = [
        {"recording_id": "call", "start": a, "duration": b - a, "channel": side, "speaker": NAMES[side]}
        for side, a, b in TURNS
    ]
    turns[0] |= {"start": 0, "alignment": {"word": [["so", turns[0]["start"], turns[0]["duration"], None]]}}
    if cuts:
        cut = {"start": 0, "duration": recording["duration"], "recording": recording, "supervisions": turns}
        return write(root / "cuts.json", json.dumps([cut]))
    (root / "bank_recordings_dev.jsonl.gz").write_bytes(gzip.compress(json.dumps(recording).encode()))
    return write(root / "bank_supervisions_dev.jsonl", "\n\n".join(map(json.dumps, turns)))


def only_call(root):
    ((call,),) = load_corpus(root, detect=False).splits.values()
    return call


def assert_is_the_call(call):
    assert call.by_channel and np.array_equal(call.read(), SAMPLES)
    assert np.array_equal(np.concatenate(list(call.blocks(999, 5000, 9000))), SAMPLES[5000:9000])
    for hz in (12.5, 25, 50):
        assert np.array_equal(rasterize(call.speech, hz, 5000), rasterize(SPEECH, hz, 5000))
    events = find_events(call, "upstream")
    assert len(events) and events.equals(find_events(type(call)(**vars(call) | {"speech": SPEECH}), "upstream"))


@pytest.mark.parametrize("note", [rttm, table, praat, elan])
@pytest.mark.parametrize("own_sounds", [False, True])
@pytest.mark.parametrize("own_notes", [False, True])
def test_one_call_in_every_kind_of_folder(tmp_path, note, own_sounds, own_notes):
    sides = NAMES if own_sounds else ("ch1", "ch2")
    for number, side in enumerate(sides):
        if own_sounds:
            sound(tmp_path / f"call_{side}.wav", SAMPLES[:, number])
        if own_notes:
            note(tmp_path / f"call_{side}", {"Speaker": SPEECH[number]})
    if not own_sounds:
        sound(tmp_path / "call.wav")
    if not own_notes:
        note(tmp_path / "call", dict(zip(sides, SPEECH, strict=True)))
    call = only_call(tmp_path)
    if call.speakers == NAMES[::-1]:  # two files have no order of their own
        call = type(call)(
            **vars(call) | {"audio": call.files[1], "more_audio": call.files[:1], "speech": call.speech[::-1]}
        )
    assert call.id == "call"
    assert_is_the_call(call)


@pytest.mark.parametrize(
    ("layout", "split", "speakers", "needs"),
    [
        (upstream, "val", ("", ""), None),
        (fisher, "test", ("77", "12"), "refine"),
        (switchboard, "all", ("77", "12"), None),
        (lambda root: switchboard(root, "trans"), "all", ("77", "12"), "refine"),
        (lhotse, "val", NAMES, None),
        (lambda root: lhotse(root, cuts=True), "all", NAMES, None),
    ],
)
def test_one_call_in_every_named_layout(tmp_path, layout, split, speakers, needs):
    layout(tmp_path)
    (call,) = load_corpus(tmp_path, detect=False).splits[split]
    assert (call.speakers, call.needs) == (speakers, needs)
    assert_is_the_call(call)


@pytest.mark.parametrize("layout", [fisher, lambda root: sound(root / "call.wav")])
def test_the_detector_supplies_what_is_missing(tmp_path, layout):
    layout(tmp_path)
    corpus = load_corpus(tmp_path)
    ((call,),) = corpus.splits.values()
    assert call.needs is None and "model-labelled" in corpus.label_source
    assert (rasterize(call.speech, 100, 9400) == rasterize(SPEECH, 100, 9400)).mean() > 0.95


def test_split_lists_overrule_groups_and_only_changes_are_read_again(tmp_path, monkeypatch):
    for group in ("000", "001", "002", "064"):
        upstream(tmp_path, group, f"fe_03_{group}01")
    write(tmp_path / "train.txt", "p1 000 fe_03_00001 0 0.00 30.00 9\np1 001 fe_03_00101 0 0.00 30.00 9\n")
    events = write(tmp_path / "test_events.txt", "")
    corpus = load_corpus(tmp_path)
    assert corpus.summary().recordings.to_dict() == {"train": 2, "test": 1}
    assert corpus.event_manifests == {"test": events} and corpus.splits["test"][0].id == "p1/064/fe_03_06401"
    assert corpus.for_training().split_by == "call"

    opened, read_text = [], telephone.read_text
    monkeypatch.setattr(telephone, "read_text", lambda path: opened.append(path) or read_text(path))
    changed = write(tmp_path / "p1/regions_vap/064/fe_03_06401_B_words.txt", "1 2\n")
    assert load_corpus(tmp_path).splits["test"][0].speech[1].tolist() == [[1, 2]] and opened == [changed]

    write(tmp_path / "test.txt", "p1 000 fe_03_00001\np1 080 fe_03_08001\n")
    (tmp_path / "p1/regions_vap/001/fe_03_00101_B_words.txt").unlink()
    with pytest.raises(InputError, match=r"(?s)3 problems.*both name.*two sides.*not in the tree"):
        load_corpus(tmp_path)


@pytest.mark.parametrize("line", ["2 1 so", "-1 1 so", "nan 1 so", "1 inf so", "1,5 2 so", "1"])
def test_a_fault_in_a_words_file_is_named_by_line(tmp_path, line):
    assert telephone.read_words(write(tmp_path / "words.txt", "# words\n3 4 a\n\n0.5\t1 #b\n4 5\n")) == [
        [[0.5, 1], [3, 5]]
    ]
    with pytest.raises(InputError, match="line 2"):
        telephone.read_words(write(tmp_path / "words.txt", f"0 0.5 well\n{line}\n"))


def test_a_tree_with_only_cut_segments(tmp_path):
    upstream(tmp_path)
    shutil.rmtree(tmp_path / "p1/audio")
    (folder := tmp_path / "p1/seg/audio/000/fe_03_00001").mkdir(parents=True)
    whole = np.random.default_rng(0).integers(-9999, 9999, (2, 230 * 16_000), np.int16)
    for number in range(11):
        np.save(folder / f"{number}.npy", whole[:, number * 320_000 :][:, :480_000])
    assert np.array_equal(only_call(tmp_path).read(), whole.T / 32768)
    (folder / "10.npy").write_bytes(b"")
    with pytest.raises(InputError, match="10.npy is not an array"):
        only_call(tmp_path).read()
    (folder / "3.npy").unlink()
    with pytest.raises(InputError, match="none missing"):
        load_corpus(tmp_path)


def test_speakers_are_never_guessed_at(tmp_path):
    sound(tmp_path / "call.wav")
    note = praat(tmp_path / "call", {"A": SPEECH[0], "B": SPEECH[1]})
    assert not only_call(tmp_path).by_channel
    choice = write(tmp_path / "tiers.txt", "2: a\n1: b\n")
    assert only_call(tmp_path).by_channel and only_call(tmp_path).speakers == ("B", "A")
    choice.unlink()
    praat(note, {"A": SPEECH[0], "B": SPEECH[1], "C": SPEECH[1]})
    with pytest.raises(InputError, match="more than two speakers.*tiers.txt"):
        load_corpus(tmp_path)
    assert read_annotation(praat(note, {"words": SPEECH[0], "phones": SPEECH[0]})).speakers == ("words", "")

    (tmp_path / "call.wav").unlink()
    praat(note, dict(zip(NAMES, SPEECH, strict=True)))
    for side in "AB":
        sound(tmp_path / f"call_{side}.wav", SAMPLES[:, 0])
    with pytest.raises(InputError, match="does not say who is heard"):
        load_corpus(tmp_path)
    note.unlink()
    assert only_call(tmp_path).needs == "detect"
    sound(tmp_path / "call_B.wav", SAMPLES[:8000, 0])
    with pytest.raises(InputError, match="pad them"):
        load_corpus(tmp_path)
    sound(tmp_path / "call_C.wav", SAMPLES[:, 0])
    with pytest.raises(InputError, match="more than two speakers"):
        load_corpus(tmp_path)


def with_pauses(label):
    """Rows of speaker, start, end and text that cover the whole call."""
    for name, spans in zip(NAMES, SPEECH, strict=True):
        edges = [0, *merge_intervals(spans).flatten().tolist(), len(SAMPLES) / 8000]
        yield from ((name, a, b, [label, "hello"][number % 2]) for number, (a, b) in enumerate(pairwise(edges)))


@pytest.mark.parametrize("label", ["", "#", "Silence", "pause", "<p:>", "quiet"])
@pytest.mark.parametrize("suffix", [".csv", ".TextGrid"])
def test_labelled_pauses_are_not_speech_or_are_refused(tmp_path, label, suffix):
    sound(tmp_path / "call.wav")
    if suffix == ".csv":
        write(
            tmp_path / "call.csv",
            "role,tmin,tmax,text\n" + "".join("{},{},{},{}\n".format(*row) for row in with_pauses(label)),
        )
    else:
        grid = textgrid.Textgrid()
        for name in NAMES:
            grid.addTier(textgrid.IntervalTier(name, [row[1:] for row in with_pauses(label) if row[0] == name]))
        grid.save(str(tmp_path / "call.TextGrid"), "long_textgrid", includeBlankSpaces=True)
    if label == "quiet":
        with pytest.raises(InputError, match="speak at once 100% of the time"):
            load_corpus(tmp_path)
    else:
        assert np.array_equal(rasterize(only_call(tmp_path).speech, 50, 5000), rasterize(SPEECH[::-1], 50, 5000))


def test_speakers_who_were_merged_or_lost_are_noticed(tmp_path):
    sound(tmp_path / "call.wav")
    note = table(tmp_path / "call", dict(zip(NAMES, SPEECH, strict=True)))
    write(note, note.read_text().replace("speaker,channel", "Sprecher,Kanal"))
    with pytest.raises(InputError, match="only one speaker.*column called speaker"):
        load_corpus(tmp_path)
    note.unlink()
    praat(note, dict(zip(NAMES, SPEECH, strict=True)))
    write(tmp_path / "tiers.txt", "0: zoe\n1: adam\n")
    assert_is_the_call(only_call(tmp_path))
    write(tmp_path / "tiers.txt", "zoe\nadan\n")
    with pytest.raises(InputError, match="only one speaker.*tiers.txt"):
        load_corpus(tmp_path)


@pytest.mark.parametrize("stems", [("zoe_1", "zoe_2"), ("x_session1", "x_session2"), ("left/a", "left/b")])
def test_one_speakers_files_are_not_joined_into_a_call(tmp_path, stems):
    for stem, spans in zip(stems, SPEECH, strict=True):
        sound(tmp_path / f"{stem}.wav", SAMPLES[:, 0])
        rttm(tmp_path / stem, {"zoe": spans})
    with pytest.raises(InputError, match="2 of 2 calls have only one speaker"):
        load_corpus(tmp_path)


def test_a_call_may_be_named_after_one_of_its_speakers(tmp_path):
    for side, (stem, name) in enumerate({"P01_child": "P01", "P01_mother": "M"}.items()):
        sound(tmp_path / f"{stem}.wav", SAMPLES[:, side])
        rttm(tmp_path / stem, {name: SPEECH[side]})
    assert_is_the_call(only_call(tmp_path))


@pytest.mark.parametrize(
    "header", ["speaker,role,start,end", "who,note,start,end", 'speaker,role,"start\n(s)","end\n(s)"']
)
def test_the_plainest_heading_names_the_speaker(tmp_path, header):
    note = write(tmp_path / "call.csv", f"{header}\nzoe,agent,0,1\nadam,caller,1,2\n")
    assert read_annotation(note).speakers == ("adam", "zoe")


def test_a_speaker_is_one_person_however_a_file_spells_them(tmp_path):
    for call, names in {"a": ("Zoe", "adam"), "b": ("zoe", "ben")}.items():
        for side, name in enumerate(names):
            sound(tmp_path / f"{call}_{name}.wav", SAMPLES[:, side])
            rttm(tmp_path / f"{call}_{name}", {f"{call}_{name}": SPEECH[side]})
    assert len(speaker_groups(load_corpus(tmp_path).splits["all"])) == 1


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_a_textgrid_may_have_exponents_and_an_aligners_phones(tmp_path, form):
    note = praat(tmp_path / "call", {"zoe - word": [(0.125, 1)], "zoe - phone": [(0.125, 1)]}, form)
    annotation = read_annotation(write(note, note.read_text().replace("0.125", "5e-05")))
    assert annotation.speakers == ("zoe", "") and annotation.speech[0].tolist() == [[5e-5, 1]]


def test_an_rttm_wins_over_other_files_beside_it(tmp_path):
    sound(tmp_path / "call.wav")
    rttm(tmp_path / "call", dict(zip(NAMES, SPEECH, strict=True)))
    for name in ("call.csv", "call_scores.csv", "call.TextGrid", "index.csv", "cuts.json"):
        write(tmp_path / name, "something else")
    assert_is_the_call(only_call(tmp_path))


def test_a_manifest_cannot_run_a_command(tmp_path):
    lhotse(tmp_path, kind="command")
    assert load_corpus(tmp_path, problems := []).splits == {} and "never run" in problems[0]


TABLE = "speaker,start,end\na,0.5,1.25\nb,2,3\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy study\n\n" + TABLE.replace(",", ";").replace(".", ",").replace("\n", ";;\r\n") + ";;\n",
        "# notes\n" + TABLE.replace(",", "\t").replace("start", "Begin Time (s)"),
        'Onset,Duration,Text,Speaker\n"0,5","0,75","yes, yes",a\n2,1,,b\n4,1,[noise],B\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    found = read_annotation(write(tmp_path / "call.CSV", text))
    assert found.speakers == ("a", "b") and [side.tolist() for side in found.speech] == [[[0.5, 1.25]], [[2, 3]]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace(".", ","), "line 2 does not fit the header"),
        (TABLE + 'a,"1,200",1300\n', "line 4: .* both points and commas"),
        (TABLE.replace("start", "start_ms"), "no header"),
        (TABLE + "c,4,5\n", "more than two speakers"),
        (TABLE + ",4,5\n", "line 4 names no speaker"),
        (TABLE + "a,5,4\n", "before the start"),
        (TABLE + "a,0:04,0:05\n", "not a number"),
    ],
)
def test_bad_tables(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_annotation(write(tmp_path / "call.csv", text))


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_textgrids_as_people_save_them(tmp_path, form):
    text = (path := praat(tmp_path / "call", {"a": [(1, 2)], "b": [(3, 4), (99, 100)]}, form)).read_text()
    for saved in (text.encode("utf-16"), text.strip().encode("utf-8-sig"), text.replace("\n", "\r\n\r\n").encode()):
        path.write_bytes(saved)
        assert read_annotation(path).speech[1].tolist() == [[3, 4], [99, 100]]
    with pytest.raises(InputError, match="as many intervals"):
        read_annotation(write(path, "\n".join(text.strip().split("\n")[: -4 if "long" in form else -3])))


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    root, tiers = tmp_path_factory.mktemp("formats"), {"a": [(1, 2)], "b": [(3, 4)]}
    notes = [note(root / "call", tiers) for note in (rttm, table, praat, elan)]
    files = [(read_annotation, path) for path in [*notes, praat(root / "short", tiers, "short_textgrid")]]
    files += [(read_manifest, lhotse(root)), (read_manifest, lhotse(root, cuts=True))]
    files += [(telephone.read_words, write(root / "words", "1 2 so\n3 4 yes\n"))]
    files += [(telephone.read_fisher, write(root / "fisher", "1 2 A: so\n3 4 B: yes\n"))]
    files += [(telephone.read_ms98, write(root / "ms98", "u 1 2 so\nu 3 4 [noise]\n"))]
    return [(reader, path, path.read_bytes()) for reader, path in files]


PIECES = st.sampled_from([b'"', b"\n", b",", b"-", b"nan", b"1e999", b"null", b"[", b"\0", b" "]) | st.binary(
    max_size=6
)


@settings(derandomize=True, deadline=None, max_examples=600)
@given(number=st.integers(0, 9), edits=st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 9), PIECES), max_size=3))
def test_any_damage_gives_a_result_or_a_message(valid_files, number, edits):
    reader, path, data = valid_files[number]
    for place, length, piece in edits:
        place %= len(data) + 1
        data = data[:place] + piece + data[place + length :]
    path.write_bytes(data)
    try:
        found = reader(path)
    except InputError as error:
        assert path.name in str(error)
    else:
        json.dumps([side.tolist() for side in found.speech] if reader is read_annotation else found, allow_nan=False)


def test_shorten_is_decoded_once_by_sph2pipe(tmp_path, monkeypatch):
    fields = (
        "sample_count -i 800\nchannel_count -i 2\nsample_rate -i 8000\nsample_coding -s27 ulaw,embedded-shorten-v2.00"
    )
    path = write(tmp_path / "call.sph", f"NIST_1A\n   1024\n{fields}\nend_head\n".ljust(1024) + "ajkg")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="Install sph2pipe"):
        audio_info(path)
    decoder = write(tmp_path / "sph2pipe", "#!/bin/sh\necho bad block >&2; exit 1")
    decoder.chmod(0o755)
    with pytest.raises(InputError, match="bad block"):
        read_audio(path)
    sound(decoded := tmp_path / "decoded.wav", SAMPLES[60_000:60_800])
    write(decoder, f"#!{sys.executable}\nimport sys\nsys.stdout.buffer.write(open({str(decoded)!r}, 'rb').read())")
    assert np.array_equal(read_audio(path)[0], SAMPLES[60_000:60_800])
    decoded.unlink()
    assert np.array_equal(read_audio(path, 400)[0], SAMPLES[60_400:60_800])


@pytest.fixture
def formats():
    if not (folder := os.environ.get("SPATIAL_VAP_FORMATS")):
        pytest.skip(
            "set SPATIAL_VAP_FORMATS to the folder of real format samples, whose licences keep them out of here"
        )
    return Path(folder)


def test_real_textgrids_and_elan(formats, tmp_path):
    for note in (formats / "textgrid").iterdir():
        shutil.copy(note, tmp_path)
        sound(tmp_path / f"{note.stem}.flac", np.zeros(663 * 8000, np.int16))
    call = only_call(tmp_path)
    known = read_annotation(formats.parent / "timing_primock57/train/day1_consultation06.rttm")
    assert call.speakers == ("doctor", "patient")
    for found, expected in zip(call.speech, known.speech, strict=True):
        np.testing.assert_allclose(merge_intervals(found, 0.002), merge_intervals(expected, 0.002), atol=0.002)

    path = shutil.copy(formats / "elan/DVA13U.eaf", tmp_path)
    with pytest.raises(InputError, match="kijkrichting"):
        read_annotation(path)
    write(tmp_path / "tiers.txt", "spreker*")
    known = read_annotation(formats.parent / "timing_ifadv/train/DVA13U.rttm")
    found, expected = (rasterize(note.speech, 100, 90_000) for note in (read_annotation(path), known))
    assert found[expected].mean() > 0.999 and (found == expected).mean() > 0.98  # those times leave out laughter


@pytest.mark.parametrize(("name", "least"), [("fisher_layout", 0.97), ("switchboard_layout", 0.99)])
def test_real_telephone_layouts(formats, name, least):
    call = only_call(formats / name)
    assert (rasterize(call.speech, 100, 9400) == rasterize(SPEECH, 100, 9400)).mean(1).min() > least
    assert np.abs(call.read() - SAMPLES).max() < 0.04


def test_real_meetings_and_manifests(formats):
    with pytest.raises(InputError, match="more than two speakers"):
        read_annotation(formats / "rttm/ES2011a.rttm")
    assert len(read_manifest(formats / "lhotse/ami_ES2011a_supervisions.jsonl.gz")[1]["ES2011a"]) == 4
    (tracks,) = read_manifest(formats / "lhotse/ami_cuts.json")[1].values()
    assert [spans for _, _, spans in tracks] == [[(1.46, 2.82)], [(3.36, 4.36)]]
    assert not load_corpus(formats / "lhotse", problems := []).splits
    assert sum("never run" in problem for problem in problems) == len(problems) - 1


@pytest.mark.skipif(not shutil.which("sph2pipe"), reason="sph2pipe is not installed")
@pytest.mark.parametrize("name", ["123_1ulaw_shn", "123_2ulaw_shn", "123_2pcle_shn"])
def test_real_shorten(formats, name):
    found, expected = (read_audio(formats / "sphere" / f"{name}{suffix}") for suffix in (".sph", ".decoded.flac"))
    assert np.array_equal(found[0], expected[0]) and found[1] == expected[1]
