"""`spatial-vap vap export`: write a model for other programs to run."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spatial_vap.cli.options import Outcome, command

if TYPE_CHECKING:
    from spatial_vap.vap.model import VapModel


def _release(model: "VapModel", out: Path, **options: Any) -> dict[str, Any]:
    from spatial_vap.core.messages import InputError
    from spatial_vap.vap.exporting import export_release

    if options:
        raise InputError("--sample-rate and --precision are for --format onnx. Leave them out for a release.")
    return {"upstream_ignores": export_release(model, out)}


def _onnx(model: "VapModel", out: Path, **options: Any) -> dict[str, Any]:
    from spatial_vap.vap.onnx_export import export_onnx

    return {"p_future_difference": export_onnx(model, out, **options)}


# Each writes a model to a folder, and returns what it has to report.
FORMATS: dict[str, Callable[..., dict[str, Any]]] = {"release": _release, "onnx": _onnx}


def export(model: str, format: str, out: Path, frontend: str | None, **options: Any) -> Outcome:
    """Write a model in another format."""
    from spatial_vap.core.files import read_text, write_text
    from spatial_vap.core.settings import given
    from spatial_vap.vap.checkpoints import load_vap
    from spatial_vap.vap.listener import thresholds_file

    report = FORMATS[format](load_vap(model, frontend=frontend), out, **given(**options))
    if format == "release" and (thresholds := thresholds_file(model)) and thresholds.is_file():
        write_text(out.expanduser() / thresholds.name, read_text(thresholds))
    return {"path": str(out), "format": format, **report}, f"The model is in {out}"


def add_command(commands: Any) -> None:
    parser = command(commands, "export", export)
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a checkpoint or a release")
    parser.add_argument("--frontend", metavar="MODULE:ATTRIBUTE", help="the model's plug-in frontend, if it has one")
    formats = "release: upstream's folder; onnx: one 80 ms streaming step, and an example"
    parser.add_argument("--format", choices=list(FORMATS), default="release", help=formats)
    parser.add_argument("--sample-rate", metavar="HZ", type=int, help="of the audio that an ONNX step takes (16000)")
    parser.add_argument("--precision", choices=["fp32", "int8"], help="of an ONNX step's products (fp32)")
    parser.add_argument("--out", metavar="DIR", required=True, type=Path)
