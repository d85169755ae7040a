import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score

from spatial_vap.core.bootstrap import group_weights, interval
from spatial_vap.core.messages import InputError
from spatial_vap.vap.metrics import POOLS, metric_table, score_events, score_losses


def events(count, seed=0, calls=6):
    random = np.random.default_rng(seed)
    truth = random.random(count) < 0.4
    shift = (0.2 * truth + 0.7 * random.random(count)).round(1)
    columns = {
        "recording": [f"call{number}" for number in random.integers(calls, size=count)],
        "timing": random.choice(POOLS[1:], count),
        "label": np.where(truth, "SHIFT", "HOLD"),
        "hold": 1 - shift,
        "shift": shift,
    }
    return pd.DataFrame(columns, index=np.zeros(count, int)), truth[:, None] + random.normal(size=(count, 4))


@pytest.mark.parametrize("pool", POOLS)
def test_scores_match_scikit_learn(pool):
    (test, features), (val, val_features) = events(300), events(200, seed=1)
    metrics = score_events(test, features, 2.0, val, val_features)
    keep, fit = (((frame.timing == pool) | (pool == "all")).to_numpy() for frame in (test, val))
    truth, hold, shift = test.label[keep] == "SHIFT", test["hold"][keep], test["shift"][keep]
    mean, spread = val_features[fit].mean(0), val_features[fit].std(0)
    probe = LogisticRegression(class_weight="balanced").fit(
        (val_features[fit] - mean) / spread, val.label[fit] == "SHIFT"
    )
    guesses = {
        "test": 2 * shift > hold,
        "tuned": metrics[f"tuned/{pool}/prior"] * shift > hold,
        "probe": probe.predict((features[keep] - mean) / spread),
    }
    for kind, guess in guesses.items():
        assert metrics[f"{kind}/{pool}/f1_macro"] == pytest.approx(f1_score(truth, guess, average="macro"))
        assert metrics[f"{kind}/{pool}/bacc"] == pytest.approx(balanced_accuracy_score(truth, guess))
    for scale in ["1.0", "1.2", "1.4", "1.6", "1.8", "2.0", "2.2", "2.4", "2.6", "2.8", "3.0"]:
        expected = f1_score(truth, float(scale) * shift > hold, average="macro")
        assert metrics[f"ablation/{pool}/f1_macro_scale_{scale}"] == pytest.approx(expected)
    assert metrics[f"test/{pool}/auc"] == pytest.approx(roc_auc_score(truth, shift))
    assert metrics[f"test/{pool}/events"] == keep.sum()


def test_intervals_match_copying_whole_conversations():
    test, features = events(14, calls=4)
    calls = np.unique(test.recording, return_inverse=True)[1]
    truth, shift = (test.label == "SHIFT").to_numpy(), test["shift"].to_numpy()
    weights, repeats = np.unique(group_weights(calls.max() + 1).astype(int), axis=0, return_counts=True)
    scores = {
        "auc": lambda rows: roc_auc_score(truth[rows], shift[rows]),
        "bacc": lambda rows: balanced_accuracy_score(truth[rows], shift[rows] > 0.5),
        "f1_macro": lambda rows: f1_score(truth[rows], shift[rows] > 0.5, average="macro"),
    }
    metrics = score_events(test, features, 1.0)
    resamples = [np.arange(len(test)).repeat(row[calls]) for row in weights]
    for name, score in scores.items():
        values = [score(rows) if len(set(truth[rows])) == 2 else np.nan for rows in resamples]
        found = metrics[f"test/all/{name}_low"], metrics[f"test/all/{name}_high"]
        assert found == pytest.approx(interval(np.repeat(values, repeats)))


def test_the_tuned_prior_ignores_test_data():
    val, _ = events(100, seed=9)
    assert len({score_events(*events(60, seed), 2.0, val)["tuned/all/prior"] for seed in range(3)}) == 1


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 25), st.integers(0, 25), st.integers(1, 3))
def test_small_sets_give_strict_json(count, val_count, calls):
    test, features = events(count, count, calls)
    metrics = score_events(test, features, 2.0, *events(val_count, 99))
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert ("test/all/auc" in metrics) == (test.label.nunique() == 2)
    assert min(count, val_count) >= 10 or "probe/all/bacc" not in metrics
    assert calls > 1 or not any(name.endswith("_low") for name in metrics)
    assert metric_table(metrics | {"event_rule": "loose"}).loc["events", "all"] == str(count)


def test_nothing_to_score():
    assert set(score_events(pd.DataFrame(), np.zeros((0, 4)), 2.0).values()) == {0}
    assert score_losses(pd.DataFrame()) == {} and metric_table({}).empty


def test_a_diverged_model_is_not_scored():
    test, features = events(20)
    with pytest.raises(InputError, match="not finite"):
        score_events(test.assign(shift=np.nan), features, 2.0)


def test_losses_are_weighted_by_frames_and_resampled_by_call():
    losses = pd.DataFrame(
        {"recording": list("aab"), "frames": [4, 6, 30], "loss": [5, 5, 90], "prior_loss": [8, 12, 180]}
    )
    metrics = score_losses(losses)
    assert [metrics[f"test/loss{end}"] for end in ("_low", "", "_high")] == [1, 2.5, 3]
    assert [metrics[f"test/loss_ratio{end}"] for end in ("_low", "", "_high")] == [0.5] * 3
    assert metrics["test/prior_loss"] == 5
