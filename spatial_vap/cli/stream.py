"""`spatial-vap vap`: the commands that follow a live call, and that choose and measure its thresholds."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

from spatial_vap.cli.options import Outcome, add_model, command
from spatial_vap.core.messages import InputError, say

if TYPE_CHECKING:
    import numpy as np

    from spatial_vap.vap.listener import Update

_SAMPLE_TYPES = {"s16le": "<i2", "s32le": "<i4", "f32le": "<f4"}
_HEADERS = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"NIST", b"ID3\x03", b"ID3\x04")


def _piped(channels: int, sample_format: str) -> Iterator["np.ndarray"]:
    """Standard input's samples, as soon as they arrive. A read may end in the middle of one."""
    import numpy as np

    sample, pipe = np.dtype(_SAMPLE_TYPES[sample_format]), cast(BufferedReader, sys.stdin.buffer)
    size, waiting = channels * sample.itemsize, pipe.read(4)
    if waiting in _HEADERS:
        raise InputError("Standard input is an audio file, not raw samples. Name the file, or record raw (-t raw).")
    if not waiting:
        raise InputError("Standard input is empty. Check the recorder, or name a file.")
    while arrived := pipe.read1(1 << 16):
        waiting += arrived
        whole = len(waiting) // size * size
        yield np.frombuffer(waiting[:whole], sample).reshape(-1, channels)
        waiting = waiting[whole:]
    if len(waiting) % size:
        say("The input ended in the middle of a sample. Check --channels and --format.")


def _plain(values: "np.ndarray") -> Any:
    """As JSON has them: rounded, and null where unknown."""
    import numpy as np

    if values.dtype == bool:
        return values.tolist()
    return np.where(np.isnan(values), np.array(None), values.astype(float).round(4)).tolist()


def _lines(update: "Update", events_only: bool) -> list[dict[str, Any]]:
    turns = update.turns
    predictions = [
        {
            "kind": "prediction",
            "time": float(turns.times[at]),
            **{name: _plain(values[at]) for name, values in vars(turns).items() if name not in ("times", "columns")},
            "voiced": update.voiced[at].tolist(),
            "may_speak": bool(update.may_speak[at]),
        }
        for at in range(len(turns))
    ]
    may_speak = {line["time"]: line["may_speak"] for line in predictions}
    events = [asdict(event) | {"may_speak": may_speak[event.time]} for event in update.events]
    return events if events_only else sorted(predictions + events, key=lambda line: line["time"])


def _source(
    audio: str, rate: int | None, channels: int | None, format: str | None
) -> tuple[Iterator["np.ndarray"], int, int]:
    from spatial_vap.core.audio import audio_blocks, audio_info
    from spatial_vap.spatial.foa import ambix_blocks

    if audio != "-":
        if (rate, channels, format) != (None, None, None):
            raise InputError(f"--rate, --channels and --format describe piped samples. Leave them out for {audio}.")
        info = audio_info(audio)
        blocks = ambix_blocks(audio, 1) if info.channels == 4 else audio_blocks(audio, info.sample_rate)
        return blocks, info.sample_rate, info.channels
    if rate is None or sys.stdin.isatty():
        raise InputError("Name an audio file, or pipe raw samples in and give their --rate.")
    return _piped(channels or 1, format or "s16le"), rate, channels or 1


def stream(
    model: str,
    thresholds: Path | None,
    user: int,
    precision: str,
    events_only: bool,
    frontend: str | None,
    accelerator: str | None,
    out: TextIO,
    **source: Any,
) -> Outcome:
    """Follow a file or piped samples, and print predictions and turn events as JSON lines."""
    try:
        from spatial_vap.vap.checkpoints import load_vap
        from spatial_vap.vap.listener import Listener, load_thresholds, read_thresholds

        chunks, rate, channels = _source(**source)
        loaded = load_vap(model, accelerator or "cpu", frontend)
        chosen = read_thresholds(thresholds) if thresholds else load_thresholds(model)
        listener = Listener(loaded, rate, chosen, channels, user, precision)
        for chunk in chunks:
            out.writelines(json.dumps(line) + "\n" for line in _lines(listener.push(chunk), events_only))
            out.flush()
    except BrokenPipeError:  # the reader has what it wanted; Python would flush again at exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    return None, ""


def choose_thresholds(**options: Any) -> Outcome:
    """Choose a model's end-of-turn and interruption thresholds on validation calls."""
    from spatial_vap.vap import endpointing

    thresholds, path = endpointing.choose_thresholds(**options)
    rules = f"End of turn: {thresholds.end_of_turn}\nInterruption: {thresholds.interruption}"
    text = f"{rules}\nChosen on {thresholds.chosen_on}\nThey are in {path}"
    return {"path": str(path), **thresholds.model_dump()}, text


def end_of_turn(**options: Any) -> Outcome:
    """Measure end-of-turn latency and false cut-ins, beside the best silence timeout."""
    from spatial_vap.vap.endpointing import evaluate_end_of_turn

    result = evaluate_end_of_turn(**options)
    return result.metrics, f"{result.table().to_string()}\n\n{result.method}"


def add_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = command(commands, "stream", stream)
    parser.set_defaults(out=sys.stdout)  # while a command runs, sys.stdout is the standard error
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a checkpoint, or a release's name or folder")
    parser.add_argument("audio", metavar="AUDIO", nargs="?", default="-", help="default: raw samples on standard input")
    parser.add_argument("--rate", type=int, metavar="HZ", help="of piped samples")
    parser.add_argument("--channels", type=int, choices=[1, 2, 4], help="of piped samples; 4 is AmbiX (default: 1)")
    parser.add_argument("--format", choices=list(_SAMPLE_TYPES), help="of piped samples (default: s16le)")
    parser.add_argument("--user", type=int, default=0, metavar="CHANNEL", help="the user's channel: 0 (default) or 1")
    parser.add_argument("--thresholds", type=Path, metavar="FILE", help="default: the model's own")
    parser.add_argument("--precision", default="fp32", help="fp32 (default), or int8 for speed on a CPU")
    parser.add_argument("--events-only", action="store_true", help="leave out each frame's predictions")
    parser.add_argument("--frontend", metavar="MODULE:ATTRIBUTE", help="the model's plug-in frontend, if it has one")
    parser.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], help="default: cpu")

    choosing, measuring = (
        command(commands, "choose-thresholds", choose_thresholds),
        command(commands, "end-of-turn", end_of_turn),
    )
    for parser in (choosing, measuring):
        add_model(parser)
        parser.add_argument("--corpus", metavar="DIR", help="default: the run's own corpus, or else the sample calls")
        parser.add_argument("--cut-ins", type=float, metavar="SHARE", help="the limit on false cut-ins (default: 0.15)")
        parser.add_argument("--microphone", action="store_true", help="hear one channel at a time, as the user's")
        parser.add_argument("--cache", choices=["on", "off"], help="keep the frontend's features (default: on)")
    choosing.add_argument("--out", metavar="FILE", help="default: thresholds.json in the model's folder")
    measuring.add_argument("--out", metavar="DIR", help="also write the metrics, each pause, the curves and their plot")
