"""`spatial-vap vap prepare`."""

from typing import Any

from spatial_vap.cli.options import Outcome, add_accelerator, add_settings, command


def prepare(assignments: list[str], **choices: Any) -> Outcome:
    """Check a corpus, write its event manifests and fill the feature cache."""
    from spatial_vap.core.messages import refuse, say
    from spatial_vap.core.settings import parse_assignments
    from spatial_vap.vap.preparation import prepare_vap

    found = prepare_vap(overrides=parse_assignments(assignments), **choices)
    table = f"{found.summary.round(2).to_string()}\n\nLabels: {found.label_source}. Event rule: {found.event_rule}."
    if found.problems:
        say(table)
        refuse(found.problems, shown=len(found.problems))
    result = {
        "splits": found.summary.to_dict("index"),
        "label_source": found.label_source,
        "event_rule": found.event_rule,
        "manifests": [str(path) for path in found.manifests],
        "cache": str(found.cache) if found.cache else None,
    }
    manifests = (
        f"The event manifests are in {found.manifests[0].parent}"
        if found.manifests
        else "This was one shard. When all are done, run without --shard to write the event manifests."
    )
    features = f"The features are in {found.cache}" if found.cache else "No features were cached."
    return result, f"{table}\n{features}\n{manifests}"


def add_commands(commands: Any) -> None:
    parser = command(commands, "prepare", prepare)
    parser.add_argument("corpus", metavar="CORPUS", nargs="?", help="default: the sample calls")
    parser.add_argument("--out", metavar="DIR", help="the event manifests' folder (default: one in the cache)")
    parser.add_argument("--overwrite", action="store_true", help="replace manifests that list other events")
    parser.add_argument("--shard", metavar="I/N", help="do only share I of N, counting from 0")
    parser.add_argument("--devices", type=int, help="the number of GPUs or CPU processes")
    add_accelerator(parser)
    for flag, kind in {"--frontend": str, "--setup": str, "--frame-hz": float}.items():
        parser.add_argument(flag, type=kind, help="as for `vap train`")
    add_settings(parser)
