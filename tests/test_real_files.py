"""The files that users write: as people save them, damaged at random, and past the limits in docs/limits.md."""

import copy
import gzip
import json
import math
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap import InputError, encoder_settings, load_thresholds, qa_settings, score_predictions, vap_settings
from spatial_vap.core import parsing
from spatial_vap.core.files import read_text, sample_data
from spatial_vap.core.resample import Resampler
from spatial_vap.core.settings import flatten, parse_assignments, read_yaml
from spatial_vap.spatial import quantities
from spatial_vap.spatial.dataset import read_clips, read_records, read_tracks, read_vocabulary
from spatial_vap.spatial.qa_data import read_questions
from spatial_vap.spatial.sounds import SPLITS, find_responses, find_sounds
from spatial_vap.vap import events, manifests

CASES = [json.loads(line) for line in read_text(Path(__file__).parent / "golden/scorer_cases.jsonl").splitlines()]
QUESTION = {"qa_id": 1, "task_name": "count_sources", "audio_path": "a.wav", "question": "How many?", "answer": "2"}
CLIP = {"audio": {"foa_path": "a.wav", "duration_seconds": 1}, "scene_annotation_csv_path": "a.wav"}
PATIENCE = {"threshold": 0.6, "early": 0.2, "late": 2}
CALL = SimpleNamespace(id="call", info=SimpleNamespace(seconds=60))


def fuzz(examples):
    return settings(derandomize=True, deadline=None, max_examples=examples, database=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ("a.wav", "b.wav"):
        soundfile.write(folder / name, np.full((16_000, 4), 0.1), 16_000)
    (folder / "metadata").mkdir()
    return folder


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def sounds(path):
    return [sound for split in SPLITS for found in find_sounds(path.parent, split).values() for sound in found]


def questions(path):
    return read_questions(path.parent, "train", 20, tasks={"count_sources"})


def scores(path, **choices):
    return score_predictions(predictions_jsonl=path, **choices).report


# Configs


@pytest.mark.parametrize("name", ["007", "20270102_1200", "2027-01-02", "12:30", "0x1F", "2027"])
def test_a_name_that_looks_like_a_number_or_a_date_is_kept(folder, name):
    assert vap_settings(write(folder / "my.yaml", f"name: {name}")).name == name
    assert vap_settings(overrides=parse_assignments([f"name={name}"])).name == name


def test_numbers_are_decimal_and_anchors_work(folder):
    text = "seed: 010\nvap:\n  arch: stereo\n  max_steps: 10_000\n  lr: 1.0e-3\n  temporal: &stack {n_layers: 5}\n"
    chosen = vap_settings(write(folder / "my.yaml", text + "  cross: {<<: *stack, n_heads: 2}"))
    assert (chosen.seed, chosen.vap.max_steps, chosen.vap.lr, chosen.vap.cross.n_layers) == (10, 10_000, 0.001, 5)


def test_every_preset_reads_as_pyyaml_reads_it():
    presets = list(sample_data("presets").rglob("*.yaml"))
    assert presets and [read_yaml(path) for path in presets] == [yaml.safe_load(read_text(path)) for path in presets]


def bomb(form):
    """Twelve lines whose aliases stand for a million million values."""
    lines = [f"a{level}: &a{level} " + form.format(", ".join([f"*a{level - 1}"] * 10)) for level in range(1, 13)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


BAD_CONFIGS = {
    "a block twice": ("vap:\n  lr: 1\nseed: 1\nvap:\n  max_steps: 2", "'vap' twice, on lines 1 and 4"),
    "a key twice": ("vap:\n  lr: 1\n  lr: 2", "'lr' twice"),
    "alias bomb": (bomb("[{}]"), "more than 100,000 values"),
    "merge bomb": (bomb("{{<<: [{}]}}"), "more than 100,000 values"),
    "cycle": ("vap: &loop {vap: *loop}", "20 levels deep"),
    "deep": ("vap: " + "[" * 21 + "]" * 21, "20 levels deep"),
    "deeper than the stack": ("vap:\n" + "- " * 5000, "20 levels deep"),
    "dots": ("a." * 400 + "a: 1", "more than 20 parts"),
    "digits": ("seed: " + "9" * 5000, "not valid YAML"),
    "code": ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    "wrong tag": ("cache: !!bool perhaps", "not valid YAML"),
    "no such user": ("corpus: ~no-such-user/calls", "corpus: .* not a usable path"),
    "long name": ("name: " + "a" * 300, "name: .* not a usable path"),
    "list for a block": ("vap: {audio_encoder: []}", "audio_encoder` should hold"),
    "word for a block": ("vap: {extension: room}", "extension` should hold"),
    "large": ("#" * 1_000_001, "larger than 1 MB"),
}


@pytest.mark.parametrize("fault", BAD_CONFIGS)
def test_a_config_that_would_mislead_or_explode_is_refused(folder, fault):
    text, message = BAD_CONFIGS[fault]
    with pytest.raises(InputError, match=message):
        vap_settings(write(folder / "my.yaml", text))


# Tables


RESPONSES = "audio,split,azimuth_deg,elevation_deg,distance_m\na.wav,train,-90,10,1.5\n"


@pytest.mark.parametrize(
    "text",
    [
        "Measured in May, by hand\n\n" + RESPONSES,
        "sep=;\r\n" + RESPONSES.replace(",", ";").replace(".5", ",5"),
        RESPONSES.replace("azimuth_deg", "Azimuth (deg)").replace("distance_m", "Distance M"),
        RESPONSES.replace("-", "−").replace("1.5", "１．５"),
        RESPONSES.replace(",", " | "),
        RESPONSES.replace("\n", ",,\r"),
    ],
)
def test_an_index_of_responses_reads_the_same_however_it_is_saved(folder, text):
    write(folder / "index.csv", text)
    ((found,),) = find_responses(folder, "train").values()
    assert (found.path.name, found.azimuth_deg, found.elevation_deg, found.distance_m) == ("a.wav", -90, 10, 1.5)


def test_names_that_look_the_same_are_the_same(folder):
    mac = unicodedata.normalize("NFD", "café\xa0noise")
    found = sounds(write(folder / "index.csv", f"audio,label\na.wav,café noise\nb.wav,{mac}"))
    assert [sound.label for sound in found] == ["café noise"] * 2
    with pytest.raises(InputError, match="two splits"):
        sounds(
            write(folder / "index.csv", f"audio,label,recording,split\na.wav,x,café noise,train\nb.wav,x,{mac},test")
        )


@pytest.mark.parametrize("header", ["start,end", "Start (s),End (s)", "start_time,end_time", "start_sec,end_seconds"])
def test_times_are_read_under_a_heading_with_a_unit(folder, header):
    (sound,) = sounds(write(folder / "index.csv", f"audio,label,{header}\na.wav,tap,0.25,0.5"))
    assert (sound.start, sound.stop) == (4000, 8000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('audio,label,text\na.wav,speech,"hello\nb.wav,speech,goodbye\n', "line 2 is not CSV"),
        ("audio,label,Label\na.wav,dog,cat", "two label columns"),
        ("audio,label\n" + "a" * 300 + ",dog", "not a file"),
        ("audio,label\na.wav," + "x" * 131_073, "line 2 is not CSV.*131072"),
    ],
    ids=["open quote", "column twice", "long name", "long cell"],
)
def test_an_index_that_would_mislead_is_refused(folder, text, message):
    with pytest.raises(InputError, match=message):
        sounds(write(folder / "index.csv", text))


def test_a_thousands_point_is_not_taken_for_a_decimal_one(folder):
    with pytest.raises(InputError, match="line 2: .*both points and commas"):
        read_tracks(write(folder / "a.csv", "0;0;0;90,5;0;150\n1;0;0;90;0;1.150"), 2, 1)


# Records and manifests


@pytest.mark.parametrize("read", [questions, scores])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([QUESTION], indent=1), "holds a JSON list. Name it .json"),
        (json.dumps(QUESTION | {"answer": math.nan, "prediction": "2"}), "line 1: .* answer"),
        (json.dumps(QUESTION | {"answer": "a" * 10_001, "prediction": "2"}), "line 1: .*answer is longer than"),
        ('{"a": ' * 100_000, "line 1 .*Nested too deeply"),
        ('{"answer": ' + "9" * 5000 + "}", "line 1 .*too many digits"),
    ],
    ids=["list", "NaN", "long answer", "deep", "digits"],
)
def test_bad_records_are_refused_by_cause(folder, read, text, message):
    with pytest.raises(InputError, match=message):
        read(write(folder / "train.jsonl", text))


def test_half_an_emoji_is_found_before_training(folder):
    assert questions(write(folder / "train.jsonl", json.dumps(QUESTION | {"answer": "🐕"}))).answers == ["🐕"]
    with pytest.raises(InputError, match="line 1: .*half of an emoji"):
        questions(write(folder / "train.jsonl", json.dumps(QUESTION | {"answer": "\ud83d"})))


def test_a_prediction_is_scored_up_to_its_limit(folder):
    record = QUESTION | {"prediction": "2" + " so" * 33_333}
    assert scores(write(folder / "train.jsonl", json.dumps(record)))["overall_correct"] == 1
    with pytest.raises(InputError, match="prediction is longer than 100,000 characters"):
        scores(write(folder / "train.jsonl", json.dumps(record | {"prediction": record["prediction"] + "."})))


def test_an_endless_line_is_not_read_to_its_end(folder, monkeypatch):
    monkeypatch.setattr(parsing, "MOST_LINE_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line 2 is longer than 1,000 characters"):
        list(read_records(write(folder / "train.jsonl", b"{}\n" + b" " * 100_000 + b"\xff")))
    with pytest.raises(InputError, match="^[^(]*line 1 is longer than 1,000 characters"):
        manifests.read_manifest(write(folder / "cuts.jsonl.gz", gzip.compress(b" " * 100_000 + b"\xff")))


def test_event_manifests_that_are_empty_or_absurd(folder, capsys):
    assert events.read_manifest(write(folder / "events.txt", ""), [CALL])["call"].empty
    assert "lists no events" in capsys.readouterr().err
    with pytest.raises(InputError, match="line 1: expected"):
        events.read_manifest(write(folder / "events.txt", f"p1 064 call {'1' * 100_000} {'1' * 100_000} x"), [CALL])


def test_a_damaged_sample_rate_is_refused_before_a_filter_is_built():
    assert Resampler(768_000, 16_000).delay == 16
    with pytest.raises(InputError, match="up to 2,000,000"):
        Resampler(2**31 - 1, 16_000)


# Any input gives a result or an InputError


FILES = {
    "our config": ("my.yaml", vap_settings, read_text(sample_data("presets/vap/sample.yaml"))),
    "upstream's config": ("my.yaml", vap_settings, read_text(sample_data("presets/vap/vap_speaker.yaml"))),
    "questions": ("train.jsonl", questions, f"{json.dumps(QUESTION)}\n" * 2),
    "predictions": ("train.jsonl", scores, f"{json.dumps(CASES[0])}\n"),
    "a list of records": ("train.json", lambda path: list(read_records(path)), json.dumps({"data": [QUESTION]})),
    "clips": ("metadata/train.jsonl", lambda path: read_clips(path.parents[1], "train"), json.dumps(CLIP)),
    "sounds": ("index.csv", sounds, 'audio,label,channel,start,end,text\na.wav,tap,1,0.1,0.9,"a, b"\nb.wav,tap,2,0,1,'),
    "responses": ("index.csv", lambda path: find_responses(path.parent, "train"), RESPONSES),
    "classes": ("so_vocab.csv", lambda path: read_vocabulary(path.parent), "label_id,final_label\n0,rain\n1,dog\n"),
    "tracks": ("a.csv", lambda path: read_tracks(path, 5, 2), "0,1,0,90.5,-10,150\n1,1,0,91,inf,-1\n"),
    "thresholds": ("thresholds.json", load_thresholds, json.dumps({"end_of_turn": PATIENCE})),
    "events": (
        "events.txt",
        lambda path: events.read_manifest(path, [CALL]),
        "p1 064 call 12.50 12.90 0 1 SILENT SHORT SHIFT\np1 064 call 20.25 21.00 1 1 ACTIVE LONG HOLD\n",
    ),
}
PIECES = st.sampled_from(
    b"\" ' , ; : . - [ { # &a *a !!int << nan 1e999 null \\ \0".split() + [b" ", b"\n", b"\r", b"\t"]
)
EDITS = st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 9), PIECES | st.binary(max_size=4)), max_size=3)


def result_or_message(read, *arguments, **choices):
    try:
        assert read(*arguments, **choices) is not None
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize("kind", FILES)
def test_the_files_to_damage_are_sound(folder, kind):
    name, read, text = FILES[kind]
    assert read(write(folder / name, text))


@pytest.mark.parametrize("kind", FILES)
@fuzz(80)
@given(edits=EDITS)
def test_any_damage_to_a_file(folder, kind, edits):
    name, read, text = FILES[kind]
    data = text.encode()
    for place, length, piece in edits:
        place %= len(data) + 1
        data = data[:place] + piece + data[place + length :]
    result_or_message(read, write(folder / name, data))


ODD = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2.5,
    1e308,
    10**400,
    math.nan,
    math.inf,
    "",
    " ",
    "x",
    "auto",
    "~x",
    "a\0",
    "a" * 300,
]
VALUES = st.recursive(
    st.sampled_from(ODD),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "x"]), inner, max_size=2),
    max_leaves=3,
)
CHANGES = st.lists(st.tuples(st.integers(0, 9999), VALUES), min_size=1, max_size=2)


def places(value):
    """Each container in `value`, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def changed(value, changes):
    value = copy.deepcopy(value)
    for number, new in changes:
        container, key = (found := list(places(value)))[number % len(found)]
        container[key] = copy.deepcopy(new)
    return value


@pytest.mark.parametrize("build", [vap_settings, encoder_settings, qa_settings])
@fuzz(100)
@given(changes=CHANGES, as_file=st.booleans())
def test_any_value_for_a_setting(folder, build, changes, as_file):
    usual = build().model_dump(mode="json")
    values = changed(usual, changes)
    before = dict(flatten(usual))
    values = {key: value for key, value in flatten(values) if key not in before or value != before[key]}
    if as_file:
        result_or_message(build, write(folder / "my.yaml", yaml.safe_dump(values)))
    else:
        result_or_message(build, overrides=values)


@fuzz(100)
@given(changes=CHANGES)
def test_any_value_in_upstreams_config(folder, changes):
    values = changed(yaml.safe_load(FILES["upstream's config"][2]), changes)
    result_or_message(vap_settings, write(folder / "my.yaml", yaml.safe_dump(values)), frontend="mel", setup="role")


@fuzz(100)
@given(changes=CHANGES)
def test_any_value_in_a_question_a_clip_or_thresholds(folder, changes):
    for kind, value in {
        "questions": QUESTION | {"has_spatial": True, "answer_meta": {}, "source_refs": []},
        "clips": CLIP,
        "thresholds": {"end_of_turn": PATIENCE, "format_version": 1},
    }.items():
        name, read, _ = FILES[kind]
        result_or_message(read, write(folder / name, json.dumps(changed(value, changes))))


@fuzz(200)
@given(case=st.sampled_from(CASES), changes=CHANGES, protocol=st.sampled_from(["default", "upstream", "sobench"]))
def test_any_value_in_a_prediction(folder, case, changes, protocol):
    record = {key: value for key, value in case.items() if not key.startswith(("upstream", "right"))}
    result_or_message(scores, write(folder / "train.jsonl", json.dumps(changed(record, changes))), protocol=protocol)


WORDS = (
    "minus a one twenty hundred point and half to from lasts not degrees m ms left of the azimuth 1 .5 - : ٣ ² ½ 1e9 ,"
)


@fuzz(300)
@given(st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=2), max_size=12), st.sampled_from([" ", "", "-"]))
def test_any_text_gives_finite_quantities_or_none(words, separator):
    text = separator.join(words)
    found = [read(text) for read in (quantities.read_distance, quantities.read_count, quantities.read_onset)]
    found += [quantities.read_angle(text, axis) for axis in ("azimuth", "elevation")]
    start, end = quantities.read_span(text) or (0, 0)
    assert start <= end and all(value is None or math.isfinite(value) for value in [*found, start, end])
