"""`spatial-vap qa train`, `generate` and `ask`: the commands of the language model, with upstream's flags."""

import argparse
from pathlib import Path
from typing import Any

from spatial_vap.cli.options import Outcome, add_accelerator, add_run_options, command, listed
from spatial_vap.core.messages import InputError


def train(
    assignments: list[str],
    mode: int | None,
    output_dir: Path | None,
    epochs: int | None,
    lr: float | None,
    **choices: Any,
) -> Outcome:
    """Train a language model to answer questions about ambisonic audio."""
    from spatial_vap.core.settings import given, merge, parse_assignments
    from spatial_vap.spatial.qa_settings import qa_settings

    if mode:
        if choices["start_stage"] or choices["end_stage"]:
            raise InputError("Give either a mode flag, such as --projector-only, or --start-stage and --end-stage.")
        choices |= {"start_stage": mode, "end_stage": mode, "single_stage": output_dir is not None}
    if output_dir:
        if choices["name"] or choices["runs"]:
            raise InputError("Give either --output-dir, or --name and --runs.")
        choices |= {"runs": output_dir.absolute().parent, "name": output_dir.absolute().name}
    rates = {name: choices.pop(name) or lr for name in ("projector_lr", "lora_lr", "beats_lr")}
    overrides = parse_assignments(assignments)
    chosen = qa_settings(overrides=overrides, **choices)
    stages = {
        f"stage{stage}": given(epochs=epochs, **{name: rates[name] for name in chosen.stage(stage).rates})
        for stage in range(chosen.start_stage, chosen.end_stage + 1)
    }
    settings = qa_settings(overrides=merge(stages, overrides), **choices)

    from spatial_vap.spatial.qa_training import train_spatial_qa

    run = train_spatial_qa(settings)
    scores = [
        f"{name}: {run.metrics[name]:.3f}"
        for name in ("val/loss", "test/overall", "measured/overall")
        if name in run.metrics
    ]
    return {"path": str(run.path), "metrics": run.metrics}, "\n".join([*scores, f"The run is in {run.path}"])


def generate(task_names: list[str] | None, **options: Any) -> Outcome:
    """Answer a split's questions into predictions.jsonl. Run it again to resume."""
    from spatial_vap.spatial.generation import generate_predictions

    paths = [str(path) for path in generate_predictions(task_names=listed(task_names), **options)]
    return {"predictions": paths}, "\n".join(paths)


def ask(
    run: str,
    audio: str,
    questions: list[str],
    accelerator: str | None,
    base: str | None,
    beats_checkpoint: str | None,
    **options: Any,
) -> Outcome:
    """Ask a trained model about a clip."""
    from spatial_vap.core.audio import audio_info
    from spatial_vap.core.settings import given

    audio_info(audio)  # a wrong path should not wait for the model to load
    from spatial_vap.spatial.asking import load_spatial_qa

    qa = load_spatial_qa(run, accelerator or "auto", base=base, beats_checkpoint=beats_checkpoint)
    answers = qa.ask(audio, questions, **given(**options))
    return answers, "\n".join(" ".join(answer.splitlines()) for answer in answers)


def _add_parts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", "--model-id", help="small, or the id or folder of an Audio Flamingo 3")
    parser.add_argument(
        "--beats-checkpoint", metavar="ENCODER", help="the spatial encoder: a file, a run or so-encoder"
    )


def _add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--qa-root", metavar="DIR", help="a dataset, or its qa folder")
    parser.add_argument("--audio-root", metavar="DIR", action="append", help="another folder to look for audio in")


def _add_decoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-new-tokens", type=int, help="default: 96")
    parser.add_argument("--num-beams", type=int, help="default: 1, which is greedy")
    add_accelerator(parser)


def _add_train(parser: argparse.ArgumentParser) -> None:
    _add_parts(parser)
    _add_data(parser)
    parser.add_argument("--start-stage", type=int, help="default: 1")
    parser.add_argument("--end-stage", type=int, help="default: 2")
    modes = parser.add_mutually_exclusive_group()
    for stage, flag in enumerate(("--projector-only", "--encoder-lora", "--beats-lora"), 1):
        modes.add_argument(flag, dest="mode", action="store_const", const=stage, help=f"stage {stage} alone")
    parser.add_argument(
        "--output-dir", metavar="DIR", type=Path, help="the run's folder; with a mode flag, the stage's"
    )
    parser.add_argument("--epochs", type=int, help="of each chosen stage")
    parser.add_argument("--batch-size", type=int, help="questions, over all devices together")
    parser.add_argument("--grad-accum-steps", type=int, help="multiplies the batch size")
    for flag in ("--lr", "--projector-lr", "--lora-lr", "--beats-lr"):
        parser.add_argument(flag, type=float, help="in each chosen stage that trains the part")
    for flag in ("--max-train-samples", "--max-valid-samples"):
        parser.add_argument(flag, type=int, metavar="N")
    parser.add_argument("--resume-checkpoint-path", metavar="FILE")
    parser.add_argument(
        "--resume-model-only", action="store_true", default=None, help="take its weights, and start the stage anew"
    )
    add_run_options(parser)


def add_commands(commands: Any) -> None:
    _add_train(command(commands, "train", train))

    parser = command(commands, "generate", generate)
    parser.add_argument("--run-dir", metavar="DIR", required=True, help="a run, or one stage's folder")
    parser.add_argument("--checkpoint-tags", nargs="+", metavar="TAG", help="default: best")
    parser.add_argument("--checkpoint-paths", nargs="+", metavar="FILE")
    parser.add_argument("--checkpoint-glob", metavar="PATTERN", help="within the stage's checkpoints folder")
    parser.add_argument("--split", help="default: test")
    parser.add_argument("--task-names", nargs="+", metavar="TASK")
    parser.add_argument("--max-samples", type=int, metavar="N")
    parser.add_argument("--batch-size", type=int, help="questions at once (default: 64)")
    parser.add_argument("--skip-existing", action="store_true", help="keep any predictions that are there")
    parser.add_argument(
        "--spatial-ablation",
        choices=["none", "zero", "noise", "mirror"],
        help="a control: what the spatial encoder hears",
    )
    parser.add_argument("--output-dir", metavar="DIR", help="default: the stage's bench folder")
    parser.add_argument("--devices", type=int)
    for add in (_add_data, _add_parts, _add_decoding):
        add(parser)

    parser = command(commands, "ask", ask)
    parser.add_argument("run", metavar="RUN", help="a run, a stage's folder or a checkpoint")
    parser.add_argument("audio", metavar="AUDIO")
    parser.add_argument("questions", metavar="QUESTION", nargs="+")
    parser.add_argument("--start", type=float, metavar="SECONDS", help="where in a long recording to begin")
    parser.add_argument("--seconds", type=float, help="how much of it to hear")
    parser.add_argument(
        "--convention", choices=["ambix", "fuma", "n3d"], help="default: ambix, unless the file declares B-format"
    )
    _add_parts(parser)
    _add_decoding(parser)
