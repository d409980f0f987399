"""`noiseknob store`: shows the store's size by model and stage, or prunes it."""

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
    """Print the size of the store, and with `--prune` delete the chosen caches. Return the exit status."""
    store = (arguments.cache or home() / "store").expanduser().absolute()
    if arguments.cache and not store.is_dir():
        raise UserError(f"--cache {store} is not a folder; give the paths.cache of your sweeps")
    if arguments.yes and not arguments.prune:
        raise UserError("--yes applies only to --prune; add --prune, or remove --yes")
    everything = list(caches(store))
    chosen = _filter_caches(everything, arguments)
    if not chosen:
        print(f"Nothing in {store} matches." if everything else f"The store in {store} is empty.")
        return 0
    if not arguments.prune:
        print(f"The store in {store}:\n\n{_table(chosen)}")
        return 0

    print(f"This would be deleted from {store}, which holds {_total_size(everything)}:\n\n{_table(chosen)}\n")
    print("Sweep folders are not affected. A later sweep recomputes what it needs.", flush=True)
    if not (arguments.yes or _confirm(f"Delete {_total_size(chosen)}? [y/N] ")):
        print("Nothing was deleted.")
        return 0
    for cache in chosen:
        cache.delete()
    print(f"Deleted {_total_size(chosen)}.")
    return 0


def _filter_caches(found: Sequence[CacheUsage], arguments: Namespace) -> list[CacheUsage]:
    """Return the caches that match `--model`, `--stage` and `--older-than`. Raise UserError for an invalid filter."""
    models, stages = {model for cache in found for model in cache.models}, {cache.stage for cache in found}
    for option, available in (("model", models), ("stage", stages)):
        if available and (absent := set(getattr(arguments, option)) - available):
            names = ", ".join(sorted(available))
            raise UserError(f"the store holds nothing for --{option} {min(absent)}; it has {names}")
    days = arguments.older_than
    if days is not None and not days >= 0:
        raise UserError(f"--older-than takes a number of days, 0 or more, not {days}")

    def matches_models(cache: CacheUsage) -> bool:
        """A cache that several models use is listed for any of them, but pruned only for all of them."""
        named = [model in arguments.model for model in cache.models]
        return not arguments.model or (all(named) if arguments.prune else any(named))

    return [
        cache
        for cache in found
        if matches_models(cache)
        and (not arguments.stage or cache.stage in arguments.stage)
        and (days is None or time.time() - cache.used > days * _DAY)
    ]


def _confirm(question: str) -> bool:
    """Ask a yes/no question, and return whether the answer is yes. Raise UserError if there is no terminal."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError("nothing was deleted, since there is no terminal to ask on; add --yes")
    try:
        return input(question).strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _total_size(group: Sequence[CacheUsage]) -> str:
    """Return the total size of these caches as text, such as `1.20MB`."""
    return str(tqdm.format_sizeof(sum(cache.size for cache in group), "B"))


def _table(chosen: Sequence[CacheUsage]) -> str:
    """Return a table of the caches' size, file count and last use, by model and stage."""
    groups = defaultdict(list)
    for cache in chosen:
        groups[", ".join(cache.models), cache.stage].append(cache)

    def cells(group: Sequence[CacheUsage]) -> list[str]:
        used = time.strftime("%Y-%m-%d", time.localtime(max(cache.used for cache in group)))
        return [_total_size(group), f"{sum(len(cache.files) for cache in group):,}", used]

    rows = [[*names, *cells(groups[names])] for names in sorted(groups)] + [["total", "", *cells(chosen)]]
    headings, alignments = ["model", "stage", "size", "files", "last used"], ["left", "left", "right", "right", "left"]
    return tabulate(rows, headings, disable_numparse=True, colalign=alignments)
