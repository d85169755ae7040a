"""`spatial-vap cache`: see the cache's size, or empty it."""

from typing import Any

from spatial_vap.cli.options import Outcome, command


def cache(clear: bool) -> Outcome:
    """Show where the cache is, and its size by kind."""
    from spatial_vap.core.storage import cache_usage, clear_cache

    usage = clear_cache() if clear else cache_usage()
    result = {"path": str(usage.path), "bytes": usage.sizes, "total_bytes": usage.total, "cleared": clear}
    return result, f"Deleted from {usage}" if clear else str(usage)


def add_command(commands: Any) -> None:
    command(commands, "cache", cache).add_argument(
        "--clear", action="store_true", help="delete what spatial-vap has cached; other files in the folder stay"
    )
