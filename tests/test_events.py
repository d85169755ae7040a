from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spatial_vap.core.audio import AudioInfo
from spatial_vap.core.messages import InputError
from spatial_vap.vap.activity import rasterize
from spatial_vap.vap.corpus import Recording, load_corpus
from spatial_vap.vap.events import find_events


def call(first, second, seconds=200):
    speech = tuple(np.array(row, float).reshape(-1, 2) for row in (first, second))
    return Recording("call", Path("call.wav"), AudioInfo(seconds * 8000, 2, 8000), speech, ("a", "b"), True)


@st.composite
def dialogues(draw):
    pauses, lengths = st.sampled_from([-60, 0, 5, 10, 11, 20, 100, 250, 300, 301]), st.sampled_from([70, 100, 101, 237])
    rows, now = ([], []), draw(st.integers(700, 1000))
    for speaker, pause, length in draw(st.lists(st.tuples(st.integers(0, 1), pauses, lengths), max_size=20)):
        rows[speaker].append(((now + pause) / 100, (now + pause + length) / 100))
        now += pause + length
    return rows


def joined(words, gap):
    units = []
    for start, end in sorted(words):
        if units and start - units[-1][1] <= gap:
            units[-1][1] = max(end, units[-1][1])
        else:
            units.append([start, end])
    return units


def plain_upstream_events(rows):
    units = [joined(row, 0.1) for row in rows]

    def alone(low, high):
        for who in (0, 1):
            covers = any(start <= low and end >= high for start, end in units[who])
            if covers and not any(start < high and end > low for start, end in units[1 - who]):
                return who

    for (_, stop), (resume, _) in pairwise(joined(units[0] + units[1], 0)):
        before, after, gap = alone(stop - 1, stop), alone(resume, resume + 1), resume - stop
        if before is None or after is None:
            continue
        kind = ("LONG" if gap >= 1 else "SHORT", "HOLD" if before == after else "SHIFT")
        if gap <= 3 and 10 <= stop + 0.1 <= resume:
            yield "call", stop, resume, before, after, "SILENT", *kind, stop + 0.1
        if gap + 0.5 <= 3 and stop - 0.1 >= 10:
            yield "call", round(stop - 0.5, 2), stop, before, after, "ACTIVE", *kind, stop - 0.1


@settings(derandomize=True, deadline=None, max_examples=100)
@given(dialogues())
def test_upstream_rule_matches_a_plain_loop(rows):
    found = find_events(call(*rows), "upstream")
    assert list(found.itertuples(index=False, name=None)) == list(plain_upstream_events(rows))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(dialogues(), st.sampled_from([12.5, 25, 50]), st.integers(0, 900))
def test_rasterize_matches_a_plain_loop(rows, hz, frames):
    expected = np.zeros((2, frames), bool)
    for speaker, row in enumerate(rows):
        for start, end in row:
            expected[speaker, round(start * hz) : round(end * hz)] = True
    np.testing.assert_array_equal(rasterize(call(*rows).speech, hz, frames), expected)


@pytest.mark.parametrize(("split", "holds", "shifts"), [("train", 108, 148), ("val", 22, 25), ("test", 22, 28)])
def test_loose_counts_of_the_sample(split, holds, shifts):
    events = pd.concat(find_events(recording, "loose") for recording in load_corpus().splits[split])
    assert events[events.timing == "SILENT"].label.value_counts().to_dict() == {"HOLD": holds, "SHIFT": shifts}


def test_loose_rule_keeps_early_events_and_long_gaps():
    events = find_events(call([(0.5, 1.0)], [(9.0, 9.2)]), "loose")
    assert events.timing.tolist() == ["SILENT", "ACTIVE"] and events.time.tolist() == pytest.approx([1.1, 0.9])
    assert set(events.label) == {"SHIFT"} and set(events.gap_type) == {"LONG"}


@pytest.mark.parametrize("rule", ["upstream", "loose"])
def test_no_event_without_a_gap_in_the_audio(rule):
    for recording in (call([], []), call([(1, 20)], []), call([(1, 20)], [(21, 23)], seconds=19)):
        assert find_events(recording, rule).shape == (0, 9)


def test_unknown_rule():
    with pytest.raises(InputError, match="upstream or loose"):
        find_events(call([], []), "strict")
