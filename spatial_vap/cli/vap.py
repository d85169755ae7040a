"""`spatial-vap vap`: the turn-taking commands."""

import argparse
from pathlib import Path
from typing import Any

from spatial_vap.cli import evaluate, export, prepare, stream
from spatial_vap.cli.options import Outcome, add_model, add_run_options, command
from spatial_vap.core.messages import InputError, is_first_process


def train(assignments: list[str], test: bool, protocol: str | None, **choices: Any) -> Outcome:
    """Train a turn-taking model and test it."""
    from spatial_vap.core.settings import parse_assignments
    from spatial_vap.vap.settings import vap_settings
    from spatial_vap.vap.training import train_vap

    if test:
        return _test(parse_assignments(assignments), protocol, **choices)
    if protocol:
        raise InputError("--protocol goes with --test. Train first, then test the run by its --name.")
    run = train_vap(vap_settings(overrides=parse_assignments(assignments), **choices))
    return {"path": str(run.path), "metrics": run.metrics}, f"{evaluate.report(run.metrics)}\nThe run is in {run.path}"


def _test(overrides: dict[str, Any], protocol: str | None, checkpoint: str | None, **choices: Any) -> Outcome:
    from spatial_vap.vap.releases import read_stored
    from spatial_vap.vap.settings import vap_settings
    from spatial_vap.vap.training import evaluate_stored

    if not is_first_process():  # one process scores everything
        return None, ""
    if checkpoint and choices["weights"]:
        raise InputError("Give either --checkpoint or --weights, not both.")
    choices["weights"] = checkpoint or choices["weights"]
    if choices["name"] and not choices["weights"]:
        places = {key: overrides[key] for key in overrides.keys() & {"runs", "checkpoint_dir"}}
        known = choices if choices["config"] else {"runs": choices["runs"]}
        runs = vap_settings(overrides=places, **known).runs
        choices["weights"] = run = Path(runs) / choices["name"]
        choices["config"] = choices["config"] or run / "settings.yaml"  # the run's own corpus and event rule
    if protocol == "clips":
        overrides = {"event_rule": "upstream"} | overrides
    elif choices["weights"] and not choices["config"]:
        overrides = {"event_rule": read_stored(choices["weights"]).facts.get("event_rule", "upstream")} | overrides
    metrics = evaluate_stored(vap_settings(overrides=overrides, **choices), choices["frontend"], protocol).metrics
    return metrics, evaluate.report(metrics)


def predict(
    model: str, audio: list[Path], out: Path, vad: list[Path], frontend: str | None, accelerator: str | None
) -> Outcome:
    """Write p_now, p_future and p_shift for every frame of some recordings."""
    from spatial_vap.vap.checkpoints import load_vap
    from spatial_vap.vap.prediction import predict_files

    paths = [str(path) for path in predict_files(load_vap(model, accelerator or "auto", frontend), audio, out, vad)]
    return {"files": paths}, "\n".join(paths)


def add_commands(half: argparse.ArgumentParser) -> None:
    commands = half.add_subparsers(required=True, metavar="COMMAND")
    corpus = "a folder of recordings and annotations (default: the sample calls)"

    parser = command(commands, "train", train)
    parser.add_argument("--corpus", metavar="DIR", help=corpus)
    parser.add_argument("--frontend", help="mimi (default), cpc, mel or module:attribute")
    parser.add_argument("--setup", help="role (default), speaker, speaker_mono or room")
    parser.add_argument("--frame-hz", type=float, help="25 (default), 12.5 or 50")
    parser.add_argument("--pos-encoding", help="alibi, rope, sinusoidal or none (default: the preset's)")
    add_run_options(parser)
    parser.add_argument("--weights", metavar="MODEL", help="start from a release (name or folder), run or checkpoint")
    parser.add_argument("--checkpoint", metavar="FILE", help="a run's last.ckpt resumes it; any other is as --weights")
    parser.add_argument("--test", action="store_true", help="only test --checkpoint, --weights or the run --name")
    parser.add_argument("--protocol", choices=["one_pass", "clips", "ekstedt"], help="for --test; upstream's is clips")
    parser.add_argument("--wandb", action="store_true", default=None, help="also log to Weights & Biases")
    parser.add_argument("--wandb-project", metavar="NAME", help="default: spatial-vap")

    export.add_command(commands)

    prepare.add_commands(commands)
    evaluate.add_commands(commands)
    stream.add_commands(commands)

    parser = command(commands, "predict", predict)
    add_model(parser)
    parser.add_argument("audio", metavar="AUDIO", nargs="+", type=Path)
    parser.add_argument("--out", metavar="FILE_OR_DIR", required=True, type=Path, help="a .csv file or a folder")
    parser.add_argument(
        "--vad",
        metavar="FILE",
        action="append",
        default=[],
        type=Path,
        help="for speaker_mono: each recording's annotation",
    )
