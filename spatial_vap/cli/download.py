"""`spatial-vap download`: fetch pretrained models, for a machine that will have no network."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from spatial_vap.cli.options import Outcome, command
from spatial_vap.core.messages import InputError, say


def _mimi(repo_id: str = "kyutai/mimi") -> list[Path]:
    from spatial_vap.core.files import hub_file

    return [hub_file(repo_id, "model.safetensors")]


def _cpc() -> list[Path]:
    from spatial_vap.vap.cpc import fetch_cpc

    return [fetch_cpc()]


def _release(name: str) -> list[Path]:
    """The release, and the frontend that it listens with."""
    from spatial_vap.vap.releases import fetch_release, read_stored

    weights = fetch_release(name)
    frontend = read_stored(weights).block["audio_encoder"]
    return [weights.parent, *(_cpc() if frontend["name"] == "cpc" else _mimi(frontend.get("repo_id", "kyutai/mimi")))]


def _small() -> list[Path]:
    from spatial_vap.spatial.bases import fetch_small_base

    return list(fetch_small_base())


def _so_encoder() -> list[Path]:
    from spatial_vap.spatial.encoder_files import checkpoint_file

    return [checkpoint_file("so-encoder")]


def _hub_model(name: str) -> list[Path]:
    from huggingface_hub import snapshot_download

    try:
        return [Path(snapshot_download(name, ignore_patterns=["*/*"]))]
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's errors
        raise InputError(
            f"Could not download {name} ({type(error).__name__}). Check the name and the network."
        ) from error


def download(models: list[str]) -> Outcome:
    """Fetch pretrained models now, so that later jobs need no network."""
    from spatial_vap.core.messages import refuse
    from spatial_vap.core.settings import suggestion
    from spatial_vap.vap.releases import RELEASES

    known: dict[str, Callable[[], list[Path]]] = {
        "mimi": _mimi,
        "cpc": _cpc,
        "small": _small,
        "so-encoder": _so_encoder,
    }
    known |= {name: partial(_release, name) for name in RELEASES}
    refuse(
        f"There is no model '{name}'. {suggestion(name, known)}"
        for name in models
        if name not in known and "/" not in name
    )
    places = {}
    for name in models:
        say(f"Fetching {name}")
        places[name] = [str(path) for path in known.get(name, partial(_hub_model, name))()]
    return places, "\n".join(f"{name}: {', '.join(paths)}" for name, paths in places.items())


def add_command(commands: Any) -> None:
    command(commands, "download", download).add_argument(
        "models",
        metavar="MODEL",
        nargs="+",
        help="mimi, cpc, a release such as vap-role-mimi, small, so-encoder, or a hub id such as "
        "nvidia/audio-flamingo-3-hf",
    )
