"""`spatial-vap qa`: the spatial commands."""

import argparse
from typing import Any

from spatial_vap.cli import language, score
from spatial_vap.cli.options import Outcome, add_run_options, add_settings, command


def simulate(
    config: str | None, assignments: list[str], sounds: str | None, responses: str | None, **top_level: Any
) -> Outcome:
    """Simulate ambisonic scenes with questions and answers, in upstream's dataset layout."""
    from spatial_vap.core.settings import given, merge, parse_assignments, read_config
    from spatial_vap.spatial import simulation

    stored = read_config(config, "simulation") if config else {}
    values = merge(
        stored, given(**top_level), {"scene": given(sounds=sounds, responses=responses)}, parse_assignments(assignments)
    )
    made = simulation.simulate(simulation.SimulationSettings.parse(values))
    lines = [f"{split}: {count} scenes, {made.questions[split]} questions" for split, count in made.scenes.items()]
    return vars(made) | {"path": str(made.path)}, "\n".join([*lines, f"The dataset is in {made.path}"])


def train_encoder(assignments: list[str], **choices: Any) -> Outcome:
    """Train a spatial encoder to detect and locate sounds, and test it."""
    from spatial_vap.core.settings import parse_assignments
    from spatial_vap.spatial.encoder_evaluation import encoder_table
    from spatial_vap.spatial.encoder_training import train_spatial_encoder

    run = train_spatial_encoder(overrides=parse_assignments(assignments), **choices)
    return {
        "path": str(run.path),
        "metrics": run.metrics,
    }, f"{encoder_table(run.metrics).to_string()}\nThe run is in {run.path}"


def add_commands(half: argparse.ArgumentParser) -> None:
    commands = half.add_subparsers(required=True, metavar="COMMAND")

    parser = command(commands, "simulate", simulate)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument("--sounds", metavar="DIR", help="your mono sounds (default: the sample's)")
    parser.add_argument("--responses", metavar="DIR", help="your measured room responses (default: the sample's)")
    add_settings(parser)

    parser = command(commands, "train-encoder", train_encoder)
    parser.add_argument("--data", metavar="DIR", help="a dataset in upstream's layout (default: simulated scenes)")
    parser.add_argument("--start-from", metavar="FILE", help="a BEATs file, an SO-Encoder file or a run")
    add_run_options(parser)

    language.add_commands(commands)
    score.add_command(commands)
