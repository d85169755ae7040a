"""`spatial-vap vap export`: write a model for other programs to run."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spatial_vap.cli.options import Outcome, command

if TYPE_CHECKING:
    from spatial_vap.vap.model import VapModel


def _release(model: "VapModel", out: Path) -> dict[str, Any]:
    from spatial_vap.vap.exporting import export_release

    return {"upstream_ignores": export_release(model, out)}


# Each writes a model to a folder, and returns what it has to report.
FORMATS: dict[str, Callable[["VapModel", Path], dict[str, Any]]] = {"release": _release}


def export(model: str, format: str, out: Path, frontend: str | None) -> Outcome:
    """Write a model in another format."""
    from spatial_vap.vap.checkpoints import load_vap

    report = FORMATS[format](load_vap(model, frontend=frontend), out)
    return {"path": str(out), "format": format, **report}, f"The model is in {out}"


def add_command(commands: Any) -> None:
    parser = command(commands, "export", export)
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a checkpoint or a release")
    parser.add_argument("--frontend", metavar="MODULE:ATTRIBUTE", help="the model's plug-in frontend, if it has one")
    parser.add_argument("--format", choices=list(FORMATS), default="release", help="release: upstream's folder")
    parser.add_argument("--out", metavar="DIR", required=True, type=Path)
