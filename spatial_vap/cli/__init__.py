"""The `spatial-vap` program. Each command imports its job only when it runs, which keeps `--help` quick."""

import argparse
import atexit
import gc
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from spatial_vap.cli import cache, download, qa, vap
from spatial_vap.core.messages import InputError, is_first_process


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Results go to standard output, progress to standard error, and bad input exits with 2."""
    parser = argparse.ArgumentParser(prog="spatial-vap", description="Who speaks next, and where is the sound?")
    halves = parser.add_subparsers(required=True, metavar="COMMAND")
    vap.add_commands(halves.add_parser("vap", help="turn-taking: train, evaluate, predict"))
    qa.add_commands(
        halves.add_parser("qa", help="spatial hearing: simulate, train-encoder, train, generate, score, ask")
    )
    download.add_command(halves)
    cache.add_command(halves)
    options = vars(parser.parse_args(arguments))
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
    """`main`, in a process of its own.

    Importing torch makes a million objects that live to the end. The collector would search them all for cycles, several times
    as they load and again at exit, which is a third of a short command's time.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    return main()
