"""`noiseknob report`: makes tables, plots and report.html from sweep folders."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from noiseknob.analysis.comparison import baseline_settings
from noiseknob.errors import UserError
from noiseknob.reports.gather import ReportOutcome, report_folder, report_sweeps
from noiseknob.sweeps.sweep import Sweep


def say(text: str) -> None:
    """Print the text at once. If the reader has closed the pipe, as `head` does, discard all further output."""
    try:
        print(text, flush=True)
    except BrokenPipeError:  # The reports are still to be written.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def report_failures(gathered: ReportOutcome) -> int:
    """Print a line for each failure, and return the exit status. A W&B failure alone gives 0."""
    if gathered.logger_error:
        print(f"W&B failed, and the results are safe on disk: {gathered.logger_error}", file=sys.stderr)
    for line in gathered.failures:
        print(f"error: {line}", file=sys.stderr)
    return 1 if gathered.failures else 0


def parse_baseline(texts: Sequence[str]) -> dict[str, str]:
    """Return the `--baseline KEY=VALUE` options as a dict."""
    if malformed := [text for text in texts if "=" not in text]:
        raise UserError(f"--baseline {malformed[0]} must be KEY=VALUE, such as schedule.lam=1.1")
    return dict(text.split("=", 1) for text in texts)


def main(arguments: Namespace) -> int:
    """Compare the sweeps in the given folders, and write their report. Return the exit status."""
    sweeps = [Sweep.open(folder) for folder in arguments.folders]
    out = report_folder(sweeps, arguments.out)
    mode = "disabled" if not arguments.wandb else os.environ.get("WANDB_MODE", "online")
    logger = {key: getattr(arguments, key) or sweeps[0].logger[key] for key in ("entity", "project")} | {"mode": mode}
    baseline = baseline_settings(
        parse_baseline(arguments.baseline), [point for sweep in sweeps for point in sweep.points]
    )
    gathered = report_sweeps(sweeps, out, logger, say, baseline, for_paper=True, columns=arguments.columns)
    if gathered.drawn:
        print(f"Tables:  {out / 'table.md'} and table.tex")
        if any(out.glob("figures/*.pdf")):
            print(f"Figures: {out / 'figures'}")
    logging_failed = mode != "disabled" and not gathered.logged
    return report_failures(gathered) or int(logging_failed)
