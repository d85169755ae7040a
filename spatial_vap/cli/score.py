"""`spatial-vap qa score`."""

from pathlib import Path
from typing import Any

from spatial_vap.cli.options import Outcome, command, listed
from spatial_vap.core.messages import InputError

_THRESHOLDS = {
    "--angle-threshold-deg": "for azimuth and elevation, unless they have their own",
    "--azimuth-threshold-deg": "default: 20",
    "--elevation-threshold-deg": "default: 10",
    "--distance-rel-threshold": "a share of the true distance (default: 0.3; sobench uses 1 m instead)",
    "--onset-threshold-s": "default: 0.4; sobench 0.2",
    "--iou-threshold": "for an event of detect_source (default: 0.5; sobench ignores time)",
}


def score(controls: list[str] | None, task_names: list[str] | None, **choices: Any) -> Outcome:
    """Score predictions, with intervals, constant answers and controls."""
    from spatial_vap.core.settings import given
    from spatial_vap.spatial.scoring import score_predictions

    if not all("=" in control for control in controls or []):
        raise InputError("--control needs a name and a file, as in --control zero=predictions.jsonl.")
    output = choices.pop("output_json") or Path(choices["predictions_jsonl"]).parent / "score_result.json"
    scores = score_predictions(
        **given(**choices),
        output_json=output,
        controls=controls and dict(control.split("=", 1) for control in controls),
        task_names=listed(task_names),
    )
    return scores.report, f"{scores}\nThe report is in {output}"


def add_command(commands: Any) -> None:
    add = command(commands, "score", score).add_argument
    add("--predictions-jsonl", metavar="F", required=True, help="what `qa generate` wrote")
    add("--qa-root", metavar="DIR", help="the questions; with it, an unanswered one counts as wrong")
    add("--split", help="default: test")
    add("--task-names", nargs="+", metavar="TASK", help="score only these tasks")
    add("--max-samples", type=int, metavar="N", help="score only the first N questions of those tasks")
    add("--protocol", choices=["default", "upstream", "sobench"], help="upstream keeps its scorer's faults")
    add("--tasks", nargs="+", metavar="MODULE:ATTRIBUTE", help="your own tasks, for their scoring rules")
    add(
        "--control",
        action="append",
        dest="controls",
        metavar="NAME=F",
        help="predictions for zero, mirror or noise (default: FOLDER__NAME/predictions.jsonl, if there)",
    )
    add("--output-json", metavar="F", help="default: score_result.json beside the predictions")
    add("--per-record-jsonl", metavar="F", help="also write each question's score")
    add("--md-output", metavar="F", help="also write the table as Markdown")
    for flag, meaning in _THRESHOLDS.items():
        add(flag, type=float, metavar="X", help=meaning)
