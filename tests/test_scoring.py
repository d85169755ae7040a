"""The expected scores here, and `right_score` in the golden cases, are model-labelled."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap.cli.score import add_command
from spatial_vap.core.messages import InputError
from spatial_vap.spatial.answers import OPPOSITE, clean_prediction, pair_id
from spatial_vap.spatial.baselines import constant_answer
from spatial_vap.spatial.examiner import Examiner
from spatial_vap.spatial.marks import Limits
from spatial_vap.spatial.questions import TASKS
from spatial_vap.spatial.rules import RULES, SOBENCH_LIMITS, SOBENCH_RULES
from spatial_vap.spatial.scoring import score_predictions
from spatial_vap.spatial.simulation import question_record
from spatial_vap.spatial.simulator import SceneSettings, Simulator
from spatial_vap.spatial.upstream_rules import UPSTREAM_RULES

GOLDEN = Path(__file__).parent / "golden" / "scorer_cases.jsonl"
CASES = [json.loads(line) for line in GOLDEN.read_text().splitlines()]
quick = settings(derandomize=True, deadline=None, max_examples=60)


def mark(task, gold, text, **record):
    return RULES[task](text, {"answer": gold, "canonical_answer": gold, **record}, Limits()).score


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def azimuths(golds):
    shared = {"task_name": "estimate_azimuth", "question": "Where?"}
    return [
        shared | {"qa_id": f"q{index}", "audio_path": f"audio/{index}.wav", "answer": f"{gold} degrees"}
        for index, gold in enumerate(golds)
    ]


def echo(records):
    return [record | {"prediction": record["answer"]} for record in records]


@pytest.mark.parametrize(("protocol", "field"), [("default", "right_score"), ("upstream", "upstream_score")])
def test_golden_cases(protocol, field):
    rows = score_predictions(predictions_jsonl=GOLDEN, protocol=protocol).records
    assert len(rows) == 66
    assert {row["pair_id"]: round(row["score"], 6) for row in rows} == {case["pair_id"]: case[field] for case in CASES}
    if protocol == "upstream":
        assert [row["parse_status"] for row in rows] == [case["upstream_parse_status"] for case in CASES]


# Task, gold, and answers separated by "|": first those that are right, then those that are wrong.
PARAPHRASES = [
    ("estimate_azimuth", "-60", "Elevation 5 degrees, azimuth -55 degrees.|5 degrees elevation and -55 degrees azimuth|3 m away at -60°|azimuth: -58, 2 meters off|minus sixty degrees|–60 deg|On your right, at about 60 degrees.|60 degrees clockwise|60° front-right|-60 degrees, on the right|300 degrees, to the right|Not 60 degrees but -60 degrees.|Source 2 is at **-60** degrees|60 degrees right of center|azimuth -60 degrees elevation 10 degrees", "60 degrees to the left|-60 seconds|An elevation of -60 degrees.|It is right at 60 degrees.|60 degrees, not to the right|The dog is at 60 degrees and the cat is on the right.|60 degrees, to the right of the cat"),
    ("estimate_elevation", "-30", "At 40 degrees to the left and 30 degrees down.|Below you by thirty degrees.|negative 28|azimuth 100, elevation -31|30 degrees below ear level", "30 degrees above the horizon|30 degrees to the right|30 degrees, below the bird"),
    ("estimate_distance", "0.5", ".5 m|50cm|half a meter|At 90 degrees, 500 mm away.|0.65 m|zero point five metres|It is .5 meters away", "5 m|0.5 seconds|0.66 m|0.5 cm"),
    ("onset_from_location", "2.3", "At azimuth 40 degrees it starts at 2.3 s.|2300 ms|2.7 s|1.9|0:02.3|From 2.3 to 6 seconds.|It ends at 9 s and starts at 2.4 s.", "2.71 s|2.3 meters|From 0.5 to 2.3 seconds."),
    ("count_sources", "3", "three|In these 20 seconds there are 3.|Source 1 is loud; three distinct sources in all.|Not two, three.|3.0|Three: the one on the left and two more.", "Two.|3.5|thirteen|someone|3 seconds"),
    ("count_sources", "1", "Only one.|A single source.|There is one source.", "None.|twenty-one"),
    ("count_sources", "0", "None.|There are no active sources.|zero", "One."),
    ("detect_time", "1.5s to 4s", "between 1.5 and 4 seconds|1.5–4 s|Source 2, at 30 degrees, sounds from 1.5 until 4 s.|It starts at 1.5 s and lasts for 2.5 s.|[1.5, 4.0]", "5 to 9 s|1.5 to 4 meters"),
    ("detect_source", "dog from 0s to 4s, door bell from 5s to 9s", "First a dog is active from 0s to 4s; then the door bell can be heard between 5 and 9 seconds.|1. Dog: 0-4 s\n2. Door_bell: 5-9 s|From 0 to 4 s, a dog. From 5 to 9 s, a door bell.|I hear the sound of a dog barking (0s - 4s), followed by door bells (5s - 9s).|dog starts at 0s and ends at 4s, door bell 5s to 9s", "hotdog from 0s to 4s|There is no dog from 0s to 4s.|door bell from 0s to 4s, dog from 5s to 9s"),
    ("identify_source_by_doa", "car", "Cars.|It isn't a bus, it's a car.|A car rather than a train.|No, it is a car.|Not a bus but a car", "A cart.|A scar.|It isn't a car.|There is no car.|Neither a bus nor a car.|A train instead of a car.|A bus or a car.|I don't think it is a car."),
    ("multi_hop", "crying_baby", "Crying babies.|the crying-baby", "A baby.|Never the crying baby."),
    ("classify_motion", "stationary", "It does not move.|It isn't moving; it is stationary.|Static.", "It is not stationary.|Non-stationary.|It is moving, not stationary.|Stationary or moving.|It is approaching."),
    ("classify_motion", "approaching", "It is moving towards you.|It is not receding but approaching.", "It is moving.|It is moving away.|It is not approaching."),
    ("same_azimuth", "no", "One is to the right, the other behind, so they differ.|That is not correct.|Negative.|They don't.|Not the same.", "Yes, both on the right.|Right.|They are not different.|I do not know."),
    ("same_azimuth", "yes", "That's right.|Both are at negative 40 degrees, the same azimuth.|There is no difference.|They do.", "The dog is on the right.|Not true."),
    ("distance_category", "far", "It isn't near; it is far.|Not close but distant.", "It is not far.|A farm."),
    ("elevation_category", "low", "Not high, but low.|At ground level.", "It isn't low.|A pillow.|Higher."),
    ("compare_distance", "cat", "The cat.|The cat, not the clock.|The clock is farther away than the cat.|Between the cat and the clock, the cat is nearer.|Compared to the clock, the cat is closer.|The clock is not closer.|The closer one is the cat.|The cat is closer to you than the clock is.|The clock is far, while the cat is near.|The cat rather than the clock is closer.", "The clock.|The clock, not the cat.|The cat is further.|Compared with the cat, the clock is closer.|Between the clock and the cat, the closer one is the clock.|The cat and the clock.|The cat isn't closer than the clock.|The dog is closer than the cat.|Closer.|The dog is further."),
    ("relative_left_right", "dog is to the left of bell.", "Left.|The bell is to the right of the dog.|The dog is on the left and the bell is on the right.|Relative to the bell, the dog is on the left.|It is not on the right but on the left.|To the left of the bell is the dog.", "The bell is left of the dog.|The dog is not to the left of the bell.|Left or right.|To the left of the bell's right.|To the left of the dog is the bell."),
    ("relative_position", "bird is above and behind dog.", "The bird is higher than the dog and behind it.|The dog is below and in front of the bird.|It is right behind the dog, and above.", "The dog is above and behind the bird.|Above.|Above, but not behind.|Above, below and behind."),
    ("relative_position", "bird is behind and to the left of dog.", "Behind and left of the dog.|The dog is front-right of the bird.", "Front-left."),
    ("relative_left_right", "Yes.", "Yes, it is on the left.", "No, it is on the right."),
    ("spatial_temporal", "rain from front-left.", "Rain, in front and to the left.|Rain from the front left, not the back.", "A train from the front-left.|Rain from the left.|Rain from the front-left or back-right.|Rain, front-left, front-right.|Not rain, front-left."),
    ("estimate_azimuth", "60", "At 60 degrees and moving to the right.|It is located right at about 60 degrees.|60 degrees right now|60 ± 5°|sixty plus or minus five degrees", "60 degrees to the right now|5 ± 60°"),
    ("estimate_elevation", "12", "At a low elevation of 12 degrees.|Just under 15 degrees.", "Slightly below, at 12 degrees."),
    ("estimate_distance", "1.5", "1,5 m|1.5 +/- 0.3 m", "1,500 m|5 m"),
    ("count_sources", "2", "One dog and one bell: 2 in total.|2 sources in total: one dog and one bell.|1. dog\n2. bell\nTotal: 2", "Two dogs and a bell, a total of three."),
    ("detect_time", "0s to 5s", "From the beginning until 5 seconds.|During the first five seconds.", "From 5 to 9 s."),
    ("detect_source", "dog from 0s to 4s", "A dog barks from 0s to 4s.|I detect a dog in the interval 0s to 4s.|A dog at azimuth 30 degrees from 0s to 4s.", "A dog or a cat from 0s to 4s.|cat rain dog from 0s to 4s|A hot dog from 0s to 4s."),
    ("detect_source", "dog from 0s to 4s, bell from 0s to 4s", "A dog and a bell are both heard from 0s to 4s.", "A cat and rain from 0s to 4s."),
    ("onset_from_location", "3", "It starts after the first 3 seconds.", "During the first 3 seconds."),
    ("classify_motion", "moving", "It is moving at a fixed distance.", "It remains in a fixed position."),
    ("estimate_azimuth", "-40", "It is 40 degrees to your right now.", "It is at 40 degrees right now."),
    ("distance_category", "near", "The frog on the far left is near.", "It is nowhere near; it's far."),
    ("compare_distance", "The closer one is the cat.", "The cat, as the clock is at 3 m.|The clock is at a greater distance.", "The cat is at a greater distance than the clock.|The clock, as the cat is at 3 m."),
    ("relative_left_right", "The dog sits to the left of the bell.", "The dog is to the bell's left.|The dog's left of the bell.", "The dog is to the bell's right."),
    ("spatial_temporal", "dog from below.", "A dog from below, from 1 up to 4 s.|A dog below, over the interval 1 to 4 s.", "A dog on the left."),
    ("spatial_temporal", "dog from left.", "A dog on the left starts right at 1 s.", "A dog on the right at 1 s."),
    ("speech_content", "well i do not know", 'They say: "Well... I, do, not - know!"|The speaker says well; I do not know', "Good morning."),
]  # fmt: skip


@pytest.mark.parametrize(("task", "gold", "right", "wrong"), PARAPHRASES, ids=[case[0] for case in PARAPHRASES])
def test_paraphrases(task, gold, right, wrong):
    expected = dict.fromkeys(right.split("|"), 1) | dict.fromkeys(wrong.split("|"), 0)
    question = "Which is closer to the listener, the clock or the cat?"
    assert [text for text, score in expected.items() if mark(task, gold, text, question=question) != score] == []


@quick
@given(st.integers(-179, 179), st.integers(-80, 80), st.integers(5, 90), st.permutations(range(4)), st.booleans())
def test_each_task_finds_its_own_number_in_any_order(azimuth, elevation, tenths, order, in_words):
    side = f"{abs(azimuth)} degrees to the {'left' if azimuth > 0 else 'right'}"
    height = f"{abs(elevation)} degrees {'above' if elevation > 0 else 'below'} the horizon"
    angles = [side, height] if in_words else [f"azimuth {azimuth}°", f"elevation {elevation}°".replace("-", "−")]
    parts = [*angles, f"{10 * tenths} cm away", f"starting at {tenths + 1} seconds"]
    text = ", ".join(parts[index] for index in order)
    tasks = ["estimate_azimuth", "estimate_elevation", "estimate_distance", "onset_from_location"]
    assert [RULES[task].read(text) for task in tasks] == pytest.approx([azimuth, elevation, tenths / 10, tenths + 1])


@quick
@given(st.integers(5, 900), st.sampled_from([-1, 1]))
def test_the_threshold_itself_passes(tenths, sign):
    for task, limit in [
        ("onset_from_location", 4),
        ("estimate_elevation", 100),
        ("estimate_azimuth", 200),
        ("estimate_distance", 0.3 * tenths),
    ]:
        assert mark(task, f"{tenths / 10}", f"{(tenths + sign * limit) / 10:.3f}") == 1
        assert mark(task, f"{tenths / 10}", f"{(tenths + sign * (limit + 0.1)) / 10:.3f}") == 0


names = st.lists(
    st.sampled_from(["dog", "bus", "rain", "train", "sea waves", "male speech", "female speech", "high hat"]),
    min_size=2,
    max_size=2,
    unique=True,
)


@quick
@given(
    names,
    st.sampled_from(
        ["It is not the {0}, it is the {1}.", "The {1} rather than the {0}.", "The {0} isn't there. I hear the {1}."]
    ),
)
def test_a_denied_label_is_not_asserted(pair, wording):
    assert [mark("identify_source_by_location", name, wording.format(*pair)) for name in pair] == [0, 1]


@quick
@given(names, st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_each_reversal_flips_a_comparison_and_a_relation(pair, swapped, opposite, denied, asked_other_way):
    first, second = pair[:: -1 if swapped else 1]
    question = f"Which is {'lower' if asked_other_way else 'higher'}, the {min(pair)} or the {max(pair)}?"
    text = f"The {first} is {'not ' * denied}{'lower' if opposite else 'higher'} than the {second}."
    assert (
        mark("compare_elevation", pair[0], text, question=question)
        == (swapped + opposite + denied + asked_other_way + 1) % 2
    )
    text = f"The {first} is to the {'right' if opposite else 'left'} of the {second}."
    assert mark("relative_left_right", f"{pair[0]} is to the left of {pair[1]}.", text) == (swapped == opposite)


@quick
@given(st.sampled_from(sorted(OPPOSITE)), st.sets(st.sampled_from(sorted(OPPOSITE))))
def test_a_contradicted_direction_earns_nothing(direction, others):
    text = "A bell from " + ", ".join(sorted({direction, OPPOSITE[direction], *others}))
    assert mark("spatial_temporal", f"bell from {direction}.", text) == 0


@quick
@given(
    st.lists(st.sampled_from([", ", "; ", "... ", " - ", "! ", " "]), min_size=4, max_size=4),
    st.lists(st.sampled_from(["is", "heard", "active", "audible", "present", "also"]), max_size=4),
)
def test_punctuation_and_filler_cost_nothing(marks, filler):
    assert mark("speech_content", "we leave at noon", "We{}leave{}at{}noon{}".format(*marks)) == 1
    assert mark("detect_source", "cat from 1s to 6s", f"A cat {' '.join(filler)} from 1s to 6s.") == 1


def wrong_answer(record):
    task, gold, meta = record["task_name"], record["canonical_answer"], record["answer_meta"]
    if task.startswith(("estimate", "count", "onset")):
        (value,) = meta.values()
        return f"{value + 45:.0f}"
    if task.startswith("compare"):
        (loser,) = {source["class_name"].replace("_", " ") for source in record["source_refs"]} - {gold}
        return f"The {loser}."
    if task.startswith("relative") or task == "spatial_temporal":
        words = record["answer"].replace("behind", "back").replace("-", " ").replace(".", " ").replace(",", " ").split()
        return " ".join(OPPOSITE.get(word, word) for word in words)
    other = {
        "yes": "No.",
        "no": "Yes.",
        "near": "far",
        "medium": "near",
        "far": "medium",
        "low": "high",
        "middle": "low",
        "high": "middle",
    }
    other |= {"moving": "stationary", "stationary": "moving", "approaching": "receding", "receding": "approaching"}
    return other.get(gold, "The tuba from 50s to 60s.")


def test_simulated_answers_are_right_and_wrong_ones_are_not():
    simulator = Simulator(SceneSettings(sources=(1, 4), moving=0.25, measured=0), "train", 0)
    examiner, rng = Examiner(dict.fromkeys(TASKS, 1), 8), np.random.default_rng(0)
    records = [
        question_record(question, task, scene, "train", 0)
        for scene in map(simulator.draw, range(300))
        for task, question in examiner.ask(scene, rng)
    ]
    assert {record["task_name"] for record in records} == set(RULES) == set(UPSTREAM_RULES) == set(TASKS)
    for rules, limits in [(RULES, Limits()), (SOBENCH_RULES, SOBENCH_LIMITS)]:
        for record in records:
            rule = rules[record["task_name"]]
            assert (rule(record["answer"], record, limits).score, rule(wrong_answer(record), record, limits).score) == (
                1,
                0,
            ), record


@pytest.mark.parametrize(
    "piece", ["9", " ", "a", "\n", "1.", "not dog ", "1 to ", "left of ", "-", '"', "“", "one ", "1 degrees "]
)
def test_long_repetitive_predictions_get_a_score(piece):
    text = "x " + piece * (8000 // len(piece)) + " x"
    for case in {case["task_name"]: case for case in CASES[:-1]}.values():
        for rules in (RULES, UPSTREAM_RULES):
            assert 0 <= rules[case["task_name"]](text, case, Limits()).score <= 1


@quick
@given(
    st.text()
    | st.lists(
        st.sampled_from(
            [
                "not",
                "dog",
                "bell",
                "cat",
                "1",
                ".5",
                "-",
                "to",
                "s",
                "left",
                "of",
                "than",
                "closer",
                "or",
                ",",
                "hundred",
            ]
        )
    ).map(" ".join)
)
def test_any_text_gets_a_score(text):
    for case in CASES[:-1]:
        for rules, limits in [(RULES, Limits()), (UPSTREAM_RULES, Limits()), (SOBENCH_RULES, SOBENCH_LIMITS)]:
            assert 0 <= rules[case["task_name"]](text, case, limits).score <= 1


@quick
@given(st.lists(st.integers(-180, 180), min_size=1, max_size=12))
def test_no_azimuth_beats_the_constant(golds):
    records, rule = azimuths(golds), RULES["estimate_azimuth"]
    answer = constant_answer("estimate_azimuth", rule, records, Limits())
    best = (abs((np.arange(360)[:, None] - golds + 180) % 360 - 180) <= 20).sum(1).max()
    assert sum(rule(answer, record, Limits()).score for record in records) == best


def test_the_constant_label_is_found_among_many():
    records = [{"answer": f"sound{index % 150}" if index % 10 else "dog"} for index in range(3000)]
    assert constant_answer("multi_hop", RULES["multi_hop"], records, Limits()) == "dog"


def test_a_bare_relation_is_about_the_sources_in_the_question():
    question = "Is the dog left or right of the bell?"
    answers = ["The bell is to the right of the dog.", "The bell is to the left of the dog."]
    assert [mark("relative_left_right", "left", text, question=question) for text in answers] == [1, 0]


def test_events_after_the_first_line_count(tmp_path):
    text = "dog from 0s to 4s\nbell from 5s to 9s"
    record = {
        "task_name": "detect_source",
        "answer": text,
        "prediction": text,
        "prediction_cleaned": clean_prediction(text),
    }
    path = write(tmp_path / "p.jsonl", [record])
    found = [
        score_predictions(predictions_jsonl=path, protocol=name).records[0]["score"] for name in ("default", "upstream")
    ]
    assert found == [1, 2 / 3]


def test_unanswered_questions_are_wrong_unless_left_out_on_purpose(tmp_path):
    questions = azimuths([0, 50, 100, 150])
    write(tmp_path / "qa/test.jsonl", [{"qa_id": "c", "task_name": "count_sources", "answer": "2"}, *questions])
    job = {"predictions_jsonl": write(tmp_path / "p.jsonl", echo(questions[:2] * 2)), "qa_root": tmp_path / "qa"}
    report = score_predictions(**job).report
    assert (report["overall_correct"], report["unanswered"], report["duplicates"]) == (0.4, 3, 2)
    report = score_predictions(**job, task_names=["estimate_azimuth"], max_samples=2).report
    assert (report["overall_correct"], report["examples"], report["unanswered"]) == (1, 2, 0)
    report = score_predictions(**job, protocol="upstream").report
    assert (report["overall_correct"], report["examples"], report["unanswered"]) == (1, 2, 3)
    with pytest.raises(InputError, match="Did you mean count_sources"):
        score_predictions(**job, task_names=["count_source"])


def test_gold_comes_from_the_questions_despite_absolute_paths(tmp_path):
    (question,) = azimuths([90])
    write(tmp_path / "qa/test.jsonl", [question])
    stale = question | {"qa_id": None, "audio_path": "/data/audio/0.wav", "answer": "0 degrees", "prediction": "90"}
    job = {"predictions_jsonl": write(tmp_path / "p.jsonl", [stale | {"pair_id": pair_id(stale)}]), "qa_root": tmp_path}
    assert score_predictions(**job).report["overall_correct"] == 1
    assert score_predictions(**job, protocol="upstream").report["overall_correct"] == 0
    write(tmp_path / "p.jsonl", echo([question | {"question": "Another dataset's?"}]))
    with pytest.raises(InputError, match="line 1 answers no question"):
        score_predictions(**job)


def test_controls_are_found_beside_the_predictions(tmp_path):
    questions = azimuths([90, -90, 60, 0])
    path = write(tmp_path / "test/predictions.jsonl", echo(questions))
    assert "Controls not run: zero, mirror." in score_predictions(predictions_jsonl=path).report["notes"]
    write(tmp_path / "test__zero/predictions.jsonl", [question | {"prediction": "0"} for question in questions[2:]])
    write(
        tmp_path / "test__mirror/predictions.jsonl",
        [question | {"prediction": said} for question, said in zip(questions, ["-90", "90", "-60", "0"], strict=True)],
    )
    scores = score_predictions(predictions_jsonl=path)
    metrics = scores.metrics("test")
    wanted = {"score": 1, "constant": 0.5, "zero": 0.5, "mirror": 0.25, "mirror_follows": 1, "examples": 4}
    assert {name: metrics[f"test/estimate_azimuth/{name}"] for name in wanted} == wanted
    assert metrics["test/overall"] == metrics["test/overall_low"] == 1
    assert "The zero control covers only 2 of 4 questions." in scores.report["notes"]
    assert scores.table().loc["estimate_azimuth", "mirror"].startswith("0.250 [")


def test_sobench(tmp_path):
    records = [
        {"task_name": "estimate_distance", "answer": "1 m", "prediction": "1.9 m"},
        {"task_name": "onset_from_location", "answer": "1 s", "prediction": "1.3 s"},
        {
            "task_name": "detect_source",
            "answer": "dog from 0s to 1s, cat from 1s to 2s",
            "prediction": "A cat and a dog.",
        },
        {
            "task_name": "spatial_temporal",
            "answer": "0s to 4s",
            "canonical_answer": "dog from left.",
            "prediction": "dog, left, 0-1 s",
        },
    ]
    path = write(tmp_path / "p.jsonl", records)
    assert [row["score"] for row in score_predictions(predictions_jsonl=path).records] == [0, 1, 0, 1]
    scores = score_predictions(predictions_jsonl=path, protocol="sobench")
    assert [row["score"] for row in scores.records] == [1, 0, 1, 0.25]
    assert "LLM judge" in scores.markdown()


def test_only_settings_can_import_a_plug_in(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_rule.py").write_text(
        "from spatial_vap.spatial.questions import Task\ntask = Task('mine', None, lambda text, record: len(text) / 4)"
    )
    path = write(
        tmp_path / "p.jsonl",
        [{"task_name": name, "answer": "a", "prediction": "ab"} for name in ("mine", "my_rule:task")],
    )
    assert score_predictions(predictions_jsonl=path).report["overall_correct"] == 0 and "my_rule" not in sys.modules
    assert [row["score"] for row in score_predictions(predictions_jsonl=path, tasks=["my_rule:task"]).records] == [
        0.5,
        0,
    ]
    write(path, [{"task_name": "mine", "answer": "a", "prediction": "too long"}])
    with pytest.raises(InputError, match="from 0 to 1"):
        score_predictions(predictions_jsonl=path, tasks=["my_rule:task"])


def test_bad_records_are_reported_together(tmp_path):
    path = write(
        tmp_path / "p.jsonl",
        [{"answer": "a"}, {"prediction": "a"}, {"answer": "a", "prediction": [], "answer_meta": 3}],
    )
    with pytest.raises(
        InputError, match=r"(?s)line 1: it has no prediction.*line 2: it has no answer.*line 3.*answer_meta"
    ):
        score_predictions(predictions_jsonl=path)
    with pytest.raises(InputError, match="a file of its own"):
        score_predictions(predictions_jsonl=path, per_record_jsonl=path)


def test_paths_may_start_from_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "test.jsonl", [{"qa_id": 1, "answer": "a"}])
    write(tmp_path / "p.jsonl", [{"qa_id": 1, "prediction": "a"}])
    places = {"predictions_jsonl": "~/p.jsonl", "qa_root": "~", "controls": {"zero": "~/p.jsonl"}}
    assert score_predictions(**places, md_output="~/scores.md").report["scores"]["zero"] == 1
    assert (tmp_path / "scores.md").exists()
    with pytest.raises(InputError, match="a file of its own"):
        score_predictions(**places, output_json="~/test.jsonl")


def test_task_names_stay_text(tmp_path):
    path = write(tmp_path / "p.jsonl", [{"task_name": "<img src=x>|\n# [a](b)", "answer": "a", "prediction": "a"}])
    scores = score_predictions(predictions_jsonl=path)
    assert "<img" not in scores.markdown() + scores._repr_html_()
    assert r"| &lt;img src=x&gt;\| \# \[a\](b) | 1 |" in scores.markdown()


def test_command(tmp_path, monkeypatch):
    def run(*flags):
        parser = argparse.ArgumentParser()
        add_command(parser.add_subparsers())
        options = vars(parser.parse_args(["score", "--predictions-jsonl", "out/p.jsonl", *flags]))
        del options["json"]
        return options.pop("job")(**options)

    monkeypatch.chdir(tmp_path)
    write(tmp_path / "out/p.jsonl", [azimuths([0])[0] | {"prediction": "25"}])
    report, text = run()
    assert report == json.loads(Path("out/score_result.json").read_text()) and "estimate_azimuth" in text
    assert report["overall_correct"] == 0
    run(
        "--angle-threshold-deg",
        "30",
        "--output-json",
        "bare.json",
        "--per-record-jsonl",
        "rows.jsonl",
        "--control",
        "zero=out/p.jsonl",
    )
    assert (
        json.loads(Path("bare.json").read_text())["scores"]["zero"]
        == json.loads(Path("rows.jsonl").read_text())["score"]
        == 1
    )


def test_scoring_needs_no_torch():
    code = "import sys, spatial_vap.spatial.scoring; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_records_with_only_a_prompt_are_distinct_questions(tmp_path):
    records = [
        {"audio_path": "a.wav", "task_name": "other", "prompt": f"Is it {name}?", "answer": "Yes."} for name in "abc"
    ]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, records)))
    answered = [
        record | {"pair_id": pair_id(record), "prediction": text}
        for record, text in zip(records, ["Yes.", "No.", "No."], strict=True)
    ]
    (tmp_path / "predictions.jsonl").write_text("\n".join(map(json.dumps, answered)))
    for root in (None, tmp_path):
        report = score_predictions(predictions_jsonl=tmp_path / "predictions.jsonl", qa_root=root).report
        assert (report["examples"], report["overall_correct"]) == (3, pytest.approx(1 / 3))
