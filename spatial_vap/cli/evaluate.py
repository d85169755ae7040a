"""`spatial-vap vap`: the commands that score and compare models."""

import argparse
from typing import Any

from spatial_vap.cli.options import Outcome, command


def report(metrics: dict[str, Any]) -> str:
    from spatial_vap.vap.metrics import metric_table

    return (
        f"{metric_table(metrics).to_string()}\n\n"
        f"Loss {metrics['test/loss']:.3f}; the class prior's is {metrics['test/prior_loss']:.3f}. "
        f"Event rule: {metrics['event_rule']}."
    )


def evaluate(**options: Any) -> Outcome:
    """Score a model on a corpus."""
    from spatial_vap.vap.evaluation import evaluate_vap

    metrics = evaluate_vap(**options).metrics
    return metrics, report(metrics)


def add_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    from spatial_vap.cli.vap import _add_model

    parser = command(commands, "evaluate", evaluate)
    _add_model(parser)
    parser.add_argument(
        "--corpus", metavar="DIR", help="a folder of recordings and annotations (default: the sample calls)"
    )
    parser.add_argument("--split", help="default: test, or all of a folder with no splits; pool several as val+test")
    parser.add_argument(
        "--event-rule", choices=["upstream", "loose"], help="default: the one the model was trained with"
    )
    parser.add_argument("--cache", choices=["on", "off"], help="keep the frontend's features (default: on)")
    parser.add_argument("--out", metavar="DIR", help="also write metrics.json and predictions.jsonl here")
