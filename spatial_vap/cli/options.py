"""Options that several commands share."""

import argparse
from collections.abc import Callable
from typing import Any

# What a command returns: its result for `--json`, and the same for people.
Outcome = tuple[Any, str]


def command(commands: Any, name: str, job: Callable[..., Outcome]) -> argparse.ArgumentParser:
    """Add a command that calls `job` with its options; the job's docstring is its help."""
    parser = commands.add_parser(name, help=job.__doc__, description=job.__doc__, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the result, alone, as JSON")
    parser.set_defaults(job=job)
    return parser


def listed(names: list[str] | None) -> list[str] | None:
    """Names that were separated by spaces or commas."""
    return names and " ".join(names).replace(",", " ").split()


def add_accelerator(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], help="default: a GPU if there is one")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a checkpoint, or a release's name or folder")
    parser.add_argument("--frontend", metavar="MODULE:ATTRIBUTE", help="the model's plug-in frontend, if it has one")
    add_accelerator(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="F", help="a preset or a YAML file")
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="assignments",
        metavar="KEY=VALUE",
        help="any setting, by its dotted key",
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """The options of every command that writes a run."""
    add_settings(parser)
    parser.add_argument("--name", help="the run's name; the same name resumes (default: a new one)")
    parser.add_argument("--runs", metavar="DIR", help="the folder that holds runs (default: runs)")
    parser.add_argument("--devices", type=int, help="the number of GPUs or CPU processes")
    add_accelerator(parser)
