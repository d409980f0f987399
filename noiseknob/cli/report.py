"""`noiseknob report`: makes tables, plots and report.html from sweep folders."""

import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from noiseknob.errors import UserError
from noiseknob.reports.gather import ReportOutcome, report_sweeps
from noiseknob.sweeps.sweep import Sweep


def say(text: str) -> None:
    """Print the text at once, even if the output is buffered."""
    print(text, flush=True)


def report_failures(gathered: ReportOutcome) -> int:
    """Print a line for each failure, and return the exit status. A W&B failure alone gives 0."""
    if gathered.logger_error:
        print(f"W&B failed, and the results are safe on disk: {gathered.logger_error}", file=sys.stderr)
    for line in gathered.failures:
        print(f"error: {line}", file=sys.stderr)
    return 1 if gathered.failures else 0


def _parse_baseline_value(text: str, settings: Sequence[Any]) -> Any:
    """Return the value that `--baseline KEY=text` means, given the `settings` that the points have for that key.

    Text that matches one of their names or paths gives that string. The points hold paths as absolute ones. Any other
    text is parsed as a number, boolean or null if it can be.
    """
    names = list(dict.fromkeys(setting for setting in settings if isinstance(setting, str)))
    typed = Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises on an unknown user)
    for name in (text, str(typed.absolute())):
        if name in names:
            return name
    # The sweep may have run from a different working directory, so compare the ends of the paths.
    matches = [name for name in names if Path(name).parts[-len(typed.parts) :] == typed.parts]
    if len(matches) == 1:
        return matches[0]
    if any(isinstance(setting, int | float) for setting in settings):
        with contextlib.suppress(ValueError):
            return float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def _parse_baseline(texts: list[str], sweeps: Sequence[Sweep]) -> dict[str, Any]:
    """Return the `--baseline KEY=VALUE` options as a dict."""
    baseline: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"--baseline {text} must be KEY=VALUE, such as schedule.lam=1.1")
        baseline[key] = _parse_baseline_value(value, [point.setting(key) for sweep in sweeps for point in sweep.points])
    return baseline


def main(arguments: Namespace) -> int:
    """Compare the sweeps in the given folders, and write their report. Return the exit status."""
    sweeps = [Sweep.open(folder) for folder in arguments.folders]
    default_out = sweeps[0].folder / "merged" if len(sweeps) > 1 else sweeps[0].folder
    out = (arguments.out or default_out).absolute()
    mode = "disabled" if not arguments.wandb else os.environ.get("WANDB_MODE", "online")
    logger = {key: getattr(arguments, key) or sweeps[0].logger[key] for key in ("entity", "project")} | {"mode": mode}
    baseline = _parse_baseline(arguments.baseline, sweeps)
    gathered = report_sweeps(sweeps, out, logger, say, baseline, for_paper=True, columns=arguments.columns)
    if gathered.drawn:
        print(f"Tables:  {out / 'table.md'} and table.tex")
        if any(out.glob("figures/*.pdf")):
            print(f"Figures: {out / 'figures'}")
    logging_failed = mode != "disabled" and not gathered.logged
    return report_failures(gathered) or int(logging_failed)
