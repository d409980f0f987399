"""`noiseknob store`."""

import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence

from tabulate import tabulate
from tqdm import tqdm

from noiseknob.errors import UserError
from noiseknob.files import home
from noiseknob.store.usage import CacheUsage, caches

_DAY = 24 * 3600


def main(arguments: Namespace) -> int:
    store = (arguments.cache or home() / "store").expanduser().absolute()
    if arguments.cache and not store.is_dir():
        raise UserError(f"--cache {store} is not a folder; give the paths.cache of your sweeps")
    if arguments.yes and not arguments.prune:
        raise UserError("--yes answers the question of --prune; add that, or leave it out")
    everything = list(caches(store))
    chosen = _chosen(everything, arguments)
    if not chosen:
        print(f"Nothing in {store} matches." if everything else f"The store in {store} is empty.")
        return 0
    if not arguments.prune:
        print(f"The store in {store}:\n\n{_table(chosen)}")
        return 0

    print(f"This would go from {store}, which holds {_size(everything)}:\n\n{_table(chosen)}\n")
    print("Sweep folders stay whole. A later sweep makes again what it needs.", flush=True)
    if not (arguments.yes or _agreed(f"Delete {_size(chosen)}? [y/N] ")):
        print("Nothing was deleted.")
        return 0
    for cache in chosen:
        cache.delete()
    print(f"Deleted {_size(chosen)}.")
    return 0


def _chosen(found: Sequence[CacheUsage], arguments: Namespace) -> list[CacheUsage]:
    """Those that pass every filter."""
    for option, held in (("model", {s.model for s in found}), ("stage", {s.stage for s in found})):
        if held and (absent := set(getattr(arguments, option)) - held):
            raise UserError(f"the store holds nothing of --{option} {min(absent)}; it has {', '.join(sorted(held))}")
    days = arguments.older_than
    if days is not None and not days >= 0:
        raise UserError(f"--older-than takes a number of days, 0 or more, not {days}")
    return [
        cache
        for cache in found
        if cache.model in (arguments.model or [cache.model])
        and cache.stage in (arguments.stage or [cache.stage])
        and (days is None or time.time() - cache.used > days * _DAY)
    ]


def _agreed(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError("nothing was deleted, since there is no terminal to ask on; add --yes")
    try:
        return input(question).strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _size(some: Sequence[CacheUsage]) -> str:
    return str(tqdm.format_sizeof(sum(cache.size for cache in some), "B"))


def _table(chosen: Sequence[CacheUsage]) -> str:
    groups = defaultdict(list)
    for cache in chosen:
        groups[cache.model, cache.stage].append(cache)

    def cells(some: Sequence[CacheUsage]) -> list[str]:
        used = time.strftime("%Y-%m-%d", time.localtime(max(cache.used for cache in some)))
        return [_size(some), f"{sum(len(cache.files) for cache in some):,}", used]

    rows = [[*names, *cells(groups[names])] for names in sorted(groups)] + [["total", "", *cells(chosen)]]
    headings, sides = ["model", "stage", "size", "files", "last used"], ["left", "left", "right", "right", "left"]
    return tabulate(rows, headings, disable_numparse=True, colalign=sides)
