"""`noiseknob tune`: chooses settings on one half of the items, and reports them on the other half."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from noiseknob.cli.run import compose_request, gather_and_report
from noiseknob.config.grammar import written
from noiseknob.plugins.imports import import_paths
from noiseknob.run import session
from noiseknob.tune.tuner import tune


def _as_overrides(settings: Mapping[str, Any], typed: Iterable[str]) -> list[str]:
    """Return the settings as overrides. A key that was `typed` with a `+` keeps it."""
    spelled = {key.lstrip("+"): key for key in (text.partition("=")[0] for text in typed)}
    return [f"{spelled.get(key, key)}={written(value)}" for key, value in settings.items()]


def main(arguments: Namespace) -> int:
    """Search the given settings, and report the winner on the other items. Return the exit status."""
    as_overrides = partial(_as_overrides, typed=arguments.overrides)
    with (
        session.command(import_paths(arguments.config_dir)) as runner,
        tune(
            compose_request(arguments, multirun=True), arguments.metric, arguments.passes, as_overrides, runner
        ) as tuning,
    ):
        print(f"Tried {len(tuning.search.points)} settings on the search half. On the other half:")
        status = gather_and_report(tuning.sweep)
    print(f"\nTo reuse the chosen setting: {shlex.join(tuning.overrides())}")
    for failure in tuning.failures():
        print(f"error: {failure}", file=sys.stderr)
    return 1 if tuning.failures() else status
