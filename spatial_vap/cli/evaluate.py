"""`spatial-vap vap`: the commands that score and compare models."""

import argparse
from typing import Any

from spatial_vap.cli.options import Outcome, add_model, add_run_options, command
from spatial_vap.core.messages import is_first_process

_CORPUS = "a folder of recordings and annotations (default: the sample calls)"


def report(metrics: dict[str, Any]) -> str:
    from spatial_vap.vap.metrics import metric_table

    facts = {"Protocol": "protocol", "Event rule": "event_rule", "Split by": "split_by", "Labels": "label_source"}
    method = " ".join(f"{title}: {metrics[key]}." for title, key in facts.items())
    own = "".join(f"\n{name}: {value:.3f}" for name, value in metrics.items() if name.startswith("tracking/"))
    return f"{metric_table(metrics).to_string()}{own}\n\n{method}"


def evaluate(**options: Any) -> Outcome:
    """Score a model or a cross-validation on a corpus."""
    from spatial_vap.vap.evaluation import evaluate_vap

    metrics = evaluate_vap(**options).metrics
    return metrics, report(metrics)


def cross_validate(assignments: list[str], **choices: Any) -> Outcome:
    """Train on each fold with each seed, and pool the held-out scores."""
    from spatial_vap.core.settings import parse_assignments
    from spatial_vap.vap import cross_validation

    result = cross_validation.cross_validate(overrides=parse_assignments(assignments), **choices)
    if not is_first_process():
        return None, ""
    text = f"{report(result.metrics)}\nThe cross-validation is in {result.path}"
    return {"path": str(result.path), "metrics": result.metrics}, text


def compare(a: str, b: str) -> Outcome:
    """Give paired intervals for the difference between two results."""
    from spatial_vap.vap.comparison import compare_vap

    comparison = compare_vap(a, b)
    legend = f"A is {a}, B is {b}. * The 95% interval excludes zero. Protocol: {comparison.metrics['protocol']}."
    return comparison.metrics, f"{comparison.table().to_string()}\n\n{legend}"


def add_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = command(commands, "evaluate", evaluate)
    add_model(parser)
    parser.add_argument("--corpus", metavar="DIR", help=_CORPUS)
    parser.add_argument(
        "--split",
        help="default: test, a fold's held-out calls, or all of a folder with no splits; pool several as val+test",
    )
    parser.add_argument("--protocol", choices=["one_pass", "clips", "ekstedt"], help="default: one_pass")
    parser.add_argument(
        "--event-rule",
        choices=["upstream", "loose"],
        help="default: the one the model was trained with; upstream for clips",
    )
    parser.add_argument(
        "--source", choices=["npy", "raw"], help="how clips are cut (default: npy for role models, otherwise raw)"
    )
    parser.add_argument("--batch-size", type=int, help="clips at a time")
    parser.add_argument("--cache", choices=["on", "off"], help="keep the frontend's features (default: on)")
    parser.add_argument("--out", metavar="DIR", help="also write the metrics, predictions and losses here")

    parser = command(commands, "cross-validate", cross_validate)
    parser.add_argument("--corpus", metavar="DIR", help=_CORPUS)
    parser.add_argument("--folds", type=int, help="default: 3")
    parser.add_argument("--seeds", type=int, nargs="+", metavar="SEED", help="default: 42")
    parser.add_argument(
        "--cv-splits", metavar="SPLITS", help="the splits dealt into folds, such as train+val (default: all)"
    )
    parser.add_argument("--frontend", help="as for train")
    parser.add_argument("--setup", help="as for train")
    parser.add_argument("--frame-hz", type=float, help="as for train")
    parser.add_argument("--pos-encoding", help="as for train")
    add_run_options(parser)

    parser = command(commands, "compare", compare)
    for name in ("a", "b"):
        parser.add_argument(name, metavar=name.upper(), help="the folder of a run, a cross-validation or an evaluation")
