"""`noiseknob tune`."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from noiseknob.cli.run import conclude, requested
from noiseknob.config.grammar import written
from noiseknob.files import write_json
from noiseknob.plugins.imports import import_paths
from noiseknob.run import session
from noiseknob.tune.tuner import tune


def _overrides(settings: Mapping[str, Any], typed: Iterable[str]) -> list[str]:
    """A key that was added with `+` needs it again."""
    spelled = {key.lstrip("+"): key for key in (text.partition("=")[0] for text in typed)}
    return [f"{spelled.get(key, key)}={written(value)}" for key, value in settings.items()]


def main(arguments: Namespace) -> int:
    with (
        session.command(import_paths(arguments.config_dir)) as runner,
        tune(requested(arguments, multirun=True), arguments.metric, arguments.passes, runner) as tuning,
    ):
        overrides = _overrides(tuning.settings(tuning.winner), arguments.overrides)
        write_json(tuning.sweep.folder / "tune.json", tuning.record() | {"overrides": overrides})
        print(f"Tried {len(tuning.search.points)} settings on the search half. On the other half:")
        status = conclude(tuning.sweep)
    print(f"\nTo reuse the chosen setting: {shlex.join(overrides)}")
    for failure in tuning.failures():
        print(f"error: {failure}", file=sys.stderr)
    return 1 if tuning.failures() else status
