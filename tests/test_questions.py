"""Every answer is worked out again from its question's text and the scene's arrays, without the generator's helpers."""

import re
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict

from spatial_vap.core.messages import InputError
from spatial_vap.spatial.examiner import Examiner
from spatial_vap.spatial.questions import TASKS, find_task
from spatial_vap.spatial.scene import Scene, Source
from spatial_vap.spatial.simulator import SceneSettings, Simulator

CENTRES = {"front-left": 45, "back-left": 135, "back-right": -135, "front-right": -45}
CENTRES |= {"front": 0, "left": 90, "back": 180, "right": -90}
HOURS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
SCALES = {"left": ("y", 1), "right": ("y", -1), "high": ("z", 1), "low": ("z", -1), "close": ("r", -1)}
SCALES |= {"away": ("r", 1), "distant": ("r", 1)}


def examine(count, weights=None, **scene):
    simulator, rng = Simulator(SceneSettings(**scene), "train", 0), np.random.default_rng(0)
    examiner = Examiner(weights or dict.fromkeys(TASKS, 1), 5)
    return [(scene, *asked) for scene in map(simulator.draw, range(count)) for asked in examiner.ask(scene, rng)]


@pytest.fixture(scope="module")
def exam():
    by_task = defaultdict(list)
    for scene, task, question in examine(3000, sources=(1, 4), moving=0.25, measured=0):
        by_task[task].append((scene, question))
    return by_task


def name(source):
    return source.label.replace("_", " ")


def where(source):
    """The coordinates of a source, which must be still."""
    track = np.stack([source.azimuth_deg, source.elevation_deg, source.distance_m])[:, source.active]
    assert np.ptp(track, axis=1).max() < 0.1
    azimuth, elevation, r = track[:, 0]
    flat, z = r * np.cos(np.radians(elevation)), r * np.sin(np.radians(elevation))
    x, y = flat * np.cos(np.radians(azimuth)), flat * np.sin(np.radians(azimuth))
    return {"azimuth": azimuth, "elevation": elevation, "r": r, "x": x, "y": y, "z": z}


def gap(first, second):
    return np.degrees(np.abs(np.angle(np.exp(1j * np.radians(first - second)))))


def mentioned(text, scene):
    found = [(match.start(), s) for s in scene.sources if (match := re.search(rf"\b[Tt]he {name(s)}\b", text))]
    return [source for _, source in sorted(found, key=lambda pair: pair[0])]


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def in_sector(text, scene):
    centre = CENTRES[re.search("|".join(CENTRES), text).group()]
    (source,) = [s for s in scene.sources if gap(s.azimuth_deg[s.active], centre).min() <= 22.5]
    assert gap(where(source)["azimuth"], centre) < 22.5
    return source


def extreme(text, sources):
    axis, sign = SCALES[re.search(rf"\b({'|'.join(SCALES)})", text).group()]
    return max(sources, key=lambda source: sign * where(source)[axis])


def check(task, scene, question):
    text, answer, gold, meta = question.question, question.answer, question.canonical_answer, question.answer_meta
    about, in_time = mentioned(text, scene), sorted(scene.sources, key=lambda source: source.start)

    def near(found, expected, tolerance=0.051):
        assert found == pytest.approx(expected, abs=tolerance)

    def picks(source):
        assert (answer, gold) == (f"The {name(source)}.", name(source))

    match task:
        case "detect_source":
            assert re.findall(r"([a-z][a-z ]*) from", answer) == [name(source) for source in in_time]
            near(numbers(answer), [time for source in in_time for time in (source.start, source.end)])
            assert [ref["class_name"] for ref in question.source_refs] == [source.label for source in in_time]
            assert numbers(answer) == [ref[key] for ref in question.source_refs for key in ("start_time", "end_time")]
        case "detect_time":
            (source,) = about
            near(numbers(answer), [source.start, source.end])
            assert numbers(answer) == meta["time_span"]
        case "estimate_azimuth" | "estimate_elevation":
            (source,), kind = about, task.removeprefix("estimate_")
            hours = [name for hour, name in enumerate(HOURS, 1) if gap(where(source)["azimuth"], -30 * hour) < 15.01]
            opening = f"At ({'|'.join(hours)}) o'clock," if kind == "azimuth" else "At"
            assert kind in text and re.fullmatch(rf"{opening} -?\d+ degrees\.", answer)
            near(numbers(answer), [where(source)[kind]], 0.501)
            near(meta[f"{kind}_deg"], where(source)[kind])
        case "estimate_distance":
            (source,) = about
            near([*numbers(answer), meta["distance_m"]], [where(source)["r"]] * 2)
        case "identify_source_by_doa":
            azimuth, elevation = np.radians(numbers(text))

            def closest(source):
                a, e = np.radians(source.azimuth_deg[source.active]), np.radians(source.elevation_deg[source.active])
                return (np.sin(e) * np.sin(elevation) + np.cos(e) * np.cos(elevation) * np.cos(a - azimuth)).max()

            (source,) = [source for source in scene.sources if closest(source) > np.cos(np.radians(25))]
            near(numbers(text), [where(source)["azimuth"], where(source)["elevation"]], 0.501)
            picks(source)
        case "identify_source_by_location":
            picks(in_sector(text, scene))
        case "onset_from_location":
            near([*numbers(answer), meta["onset_time"]], [in_sector(text, scene).start] * 2)
        case "count_sources":
            assert numbers(answer) == [meta["active_count"]] == [int(gold)] == [len(scene.sources)]
        case "classify_motion":
            (source,) = about
            turn, step = np.ptp(source.azimuth_deg[source.active]), np.diff(source.distance_m[source.active]).sum()
            if "receding" in text:
                assert abs(step) > 0.2 and gold == ("receding" if step > 0 else "approaching")
            else:
                assert turn > 15 or abs(step) > 0.2 if gold == "moving" else where(source) and gold == "stationary"
            assert answer == f"It is {gold}." and meta["motion_label"] == gold
        case "same_azimuth":
            first, second = (where(source)["azimuth"] for source in about)
            assert gap(first, second) <= 15.001 if gold == "yes" else gap(first, second) >= 44.999
            assert answer.lower() == f"{gold}."
        case "distance_category" | "elevation_category":
            (source,) = about
            if task == "distance_category":
                expected = ["near", "medium", "far"][np.digitize(where(source)["r"], [1.5, 2.5])]
            else:
                expected = ["low", "middle", "high"][np.digitize(where(source)["elevation"], [-20, 20])]
            assert (answer, gold) == (f"It is {expected}.", expected)
        case "compare_azimuth" | "compare_distance" | "compare_elevation":
            assert len(about) == 2
            picks(extreme(text, about))
        case "relative_left_right":
            first, second = about
            side = "left" if where(first)["y"] > where(second)["y"] else "right"
            assert (answer, gold) == (f"To the {side}.", f"{name(first)} is to the {side} of {name(second)}.")
        case "relative_position":
            first, second = about
            offset = {axis: where(first)[axis] - where(second)[axis] for axis in "xyz"}
            words = {"x": ("behind", "front"), "y": ("right", "left"), "z": ("below", "above")}
            length = np.linalg.norm(list(offset.values()))
            expected = {words[axis][int(step > 0)] for axis, step in offset.items() if abs(step) > length / 3}
            for said in (answer, gold):
                assert set(re.findall("behind|front|right|left|below|above", said)) == expected
            assert gold.startswith(f"{name(first)} is") and gold.endswith(f"{name(second)}.")
        case "spatial_temporal":
            source = in_time[0 if "first" in text else -1]
            place = min(CENTRES, key=lambda sector: gap(where(source)["azimuth"], CENTRES[sector]))
            assert (
                answer.startswith(f"The {name(source)} from the {place},") and gold == f"{name(source)} from {place}."
            )
            near(numbers(answer), [source.start, source.end])
            assert numbers(answer) == meta["time_span"]
        case "multi_hop":
            index = in_time.index(extreme(text, scene.sources)) + (1 if "after" in text else -1)
            assert index >= 0
            picks(in_time[index])
        case "speech_content":
            talkers = [source for source in scene.sources if source.text]
            (source,) = [in_sector(text, scene)] if re.search("|".join(CENTRES), text) else talkers
            assert gold.split() == source.text.lower().split() and f'"{gold}"' in answer
        case _:
            raise AssertionError(f"{task} has no check")


@pytest.mark.parametrize("task", TASKS)
def test_answers_are_true_and_wording_varies(exam, task):
    assert len(exam[task]) > 100
    for scene, question in exam[task]:
        check(task, scene, question)
    assert len({question.question for _, question in exam[task]}) >= 4


@st.composite
def awkward_scenes(draw):
    """Scenes with ties, repeated names, and sources on borders and at the poles."""
    sources, frames = [], np.arange(30)
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, 20))
        end = draw(st.integers(start + 1, 30))
        azimuth = draw(st.sampled_from([-180, -22.5, 0, 22.5, 90, 180]) | st.floats(-180, 180))
        tracks = [np.full(30, float(value)) for value in (azimuth, draw(st.integers(-90, 90)), draw(st.floats(0.5, 5)))]
        label = draw(st.sampled_from(["dog", "rain", "train", "clock_tick", "speech"]))
        text = "Close the window" if label == "speech" else None
        sources.append(Source(label, 0, start / 10, end / 10, (frames >= start) & (frames < end), *tracks, text, ""))
    return Scene("awkward", 3.0, tuple(sources), "room")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(awkward_scenes(), st.integers(0, 1000))
def test_awkward_scenes_get_true_answers_or_no_question(scene, seed):
    rng = np.random.default_rng(seed)
    for task in TASKS.values():
        if question := task.ask(scene, rng):
            check(task.name, scene, question)


def guessed(texts, answers):
    """The held-out accuracy of a guesser that reads words and word pairs, and hears nothing."""
    words = CountVectorizer(ngram_range=(1, 2), token_pattern=r"[\w-]+").fit_transform(texts)
    return np.mean(cross_val_predict(LogisticRegression(), words, answers, cv=KFold(3)) == np.array(answers))


CHOICES = ["count_sources", "classify_motion", "same_azimuth", "distance_category", "elevation_category"]
CHOICES += ["relative_left_right", "identify_source_by_doa", "identify_source_by_location", "multi_hop"]


@pytest.mark.parametrize(
    "task", [*CHOICES, "compare_azimuth", "compare_distance", "compare_elevation", "spatial_temporal"]
)
def test_guessing_from_the_question_scores_at_chance(exam, task):
    texts, answers = [question.question for _, question in exam[task]], []
    for scene, question in exam[task]:
        if task.startswith("compare"):
            answers.append(name(mentioned(question.question, scene)[0]) == question.canonical_answer)
        elif task == "classify_motion":  # each wording offers two answers
            answers.append(question.canonical_answer in ("moving", "approaching"))
        else:
            answers.append(question.answer.partition(" from ")[0])
    chance = 1 / len(set(answers))
    assert chance <= 0.5 and max(Counter(answers).values()) / len(answers) < 1.04 * chance + 0.01
    assert guessed(texts, answers) < chance + 3 * np.sqrt(chance * (1 - chance) / len(answers))


def test_no_constant_passes_for_most_distances_or_onsets(exam):
    metres = np.array([question.answer_meta["distance_m"] for _, question in exam["estimate_distance"]])
    seconds = np.array([question.answer_meta["onset_time"] for _, question in exam["onset_from_location"]])
    assert (abs(metres[:, None] - metres) <= 0.3 * metres).mean(1).max() < 0.4
    assert (abs(seconds[:, None] - seconds) <= 0.401).mean(1).max() < 0.4


def test_the_guesser_would_find_a_leak(exam):
    texts = [question.question for _, question in exam["same_azimuth"]]
    assert guessed(texts, ["share" in text for text in texts]) > 0.95


def test_the_mix_follows_the_weights(exam):
    counts = [len(asked) for asked in exam.values()]
    assert len(counts) == 21 and min(counts) > 0.5 * np.mean(counts) and max(counts) < 1.25 * np.mean(counts)
    asked = examine(300, {"estimate_azimuth": 3, "detect_time": 1, "multi_hop": 0}, moving=0)
    mix = Counter(task for _, task, _ in asked)
    assert set(mix) == {"estimate_azimuth", "detect_time"} and mix["estimate_azimuth"] / len(asked) == pytest.approx(
        0.75, abs=0.02
    )
    assert len({(scene.id, question.question) for scene, _, question in asked}) == len(asked)


def test_nothing_is_asked_that_the_settings_give_away():
    asked = examine(200, sources=(2, 2), moving=0, measured=1)
    fixed = {"count_sources", "classify_motion", "estimate_elevation", "elevation_category", "compare_elevation"}
    assert {task for _, task, _ in asked} == set(TASKS) - fixed - {"estimate_distance", "distance_category"}
    for scene, task, question in asked:
        check(task, scene, question)


@pytest.mark.parametrize(
    ("task", "message"),
    [("azimuth", "no task"), ("no_such_module:task", "Cannot import"), ("math:nothing", "is not a")],
)
def test_unknown_tasks_are_refused(task, message):
    with pytest.raises(InputError, match=message):
        find_task(task)
