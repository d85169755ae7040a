"""A workbench for machines that listen to people in rooms.

Names are imported on first use, so that `import spatial_vap` and `spatial-vap --help` do not wait for torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "InputError": "core.messages",
    "Run": "core.runs",
    "cache_usage": "core.storage",
    "clear_cache": "core.storage",
    "Codebook": "vap.codebook",
    "Frontend": "vap.frontend",
    "check_frontend": "vap.frontend",
    "build_frontend": "vap.frontends",
    "load_corpus": "vap.corpus",
    "VapSettings": "vap.settings",
    "vap_settings": "vap.settings",
    "VapModel": "vap.model",
    "Turns": "vap.turns",
    "push_many": "vap.stream",
    "prepare_vap": "vap.preparation",
    "train_vap": "vap.training",
    "evaluate_vap": "vap.evaluation",
    "cross_validate": "vap.cross_validation",
    "compare_vap": "vap.comparison",
    "load_vap": "vap.checkpoints",
    "Listener": "vap.listener",
    "load_thresholds": "vap.listener",
    "Thresholds": "vap.floor",
    "choose_thresholds": "vap.endpointing",
    "evaluate_end_of_turn": "vap.endpointing",
    "explore_turns": "views.turn_explorer",
    "plot_turns": "views.turn_figure",
    "plot_room": "views.room_view",
    "compare": "views.comparing",
    "compare_runs": "views.run_browser",
    "simulate": "spatial.simulation",
    "SpatialEncoder": "spatial.encoder",
    "encoder_settings": "spatial.encoder_settings",
    "train_spatial_encoder": "spatial.encoder_training",
    "AudioFlamingo3SpatialConfig": "spatial.af3",
    "AudioFlamingo3SpatialForConditionalGeneration": "spatial.af3",
    "AudioFlamingo3SpatialProcessor": "spatial.processor",
    "qa_settings": "spatial.qa_settings",
    "train_spatial_qa": "spatial.qa_training",
    "load_spatial_qa": "spatial.asking",
    "generate_predictions": "spatial.generation",
    "score_predictions": "spatial.scoring",
    "explore_attention": "views.attention_explorer",
    "plot_attention": "views.attention_figure",
    "Question": "spatial.tasks",
    "Task": "spatial.tasks",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
