"""The `spatial-vap` program. Each command imports its job only when it runs, which keeps `--help` quick."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from spatial_vap.cli import cache, download, qa, vap
from spatial_vap.core.messages import InputError, is_first_process
from spatial_vap.core.startup import spare_the_collector


def build_parser() -> argparse.ArgumentParser:
    """The parser of every command."""
    parser = argparse.ArgumentParser(prog="spatial-vap", description="Who speaks next, and where is the sound?")
    halves = parser.add_subparsers(required=True, metavar="COMMAND")
    vap.add_commands(halves.add_parser("vap", help="turn-taking: train, evaluate, predict"))
    qa.add_commands(
        halves.add_parser("qa", help="spatial hearing: simulate, train-encoder, train, generate, score, ask")
    )
    download.add_command(halves)
    cache.add_command(halves)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Results go to standard output, progress to standard error, and bad input exits with 2."""
    options = vars(build_parser().parse_args(arguments))
    job, as_json = options.pop("job"), options.pop("json")
    try:
        with redirect_stdout(sys.stderr):
            result, text = job(**options)
    except (InputError, OSError) as error:
        print(f"spatial-vap: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("spatial-vap: interrupted.", file=sys.stderr)
        return 130
    if is_first_process() and (result is not None or text):
        print(json.dumps(result) if as_json else text)
    return 0


def program() -> int:
    """`main`, in a process of its own."""
    spare_the_collector()
    return main()
