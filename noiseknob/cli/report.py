"""`noiseknob report`."""

import contextlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from noiseknob.errors import UserError
from noiseknob.reports.gather import Gathered, gather
from noiseknob.sweeps.sweep import Sweep


def say(text: str) -> None:
    print(text, flush=True)


def status_of(gathered: Gathered) -> int:
    """The exit status, after a line for each thing that went wrong."""
    if gathered.logger_error:
        print(f"W&B failed, and the results are safe on disk: {gathered.logger_error}", file=sys.stderr)
    for line in gathered.failures:
        print(f"error: {line}", file=sys.stderr)
    return 1 if gathered.failures else 0


def _value(text: str, settings: Sequence[Any]) -> Any:
    """The points say whether the key is a name or a path, which stays as typed. They hold a path as an absolute one."""
    names = list(dict.fromkeys(setting for setting in settings if isinstance(setting, str)))
    typed = Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises on an unknown user)
    for name in (text, str(typed.absolute())):
        if name in names:
            return name
    # The sweep may have run in another folder than this command.
    ending = [name for name in names if Path(name).parts[-len(typed.parts) :] == typed.parts]
    if len(ending) == 1:
        return ending[0]
    if any(isinstance(setting, int | float) for setting in settings):
        with contextlib.suppress(ValueError):
            return float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def _baseline(texts: list[str], sweeps: Sequence[Sweep]) -> dict[str, Any]:
    baseline: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"--baseline {text} must be KEY=VALUE, such as schedule.lam=1.1")
        baseline[key] = _value(value, [point.setting(key) for sweep in sweeps for point in sweep.points])
    return baseline


def main(arguments: Namespace) -> int:
    sweeps = [Sweep.open(folder) for folder in arguments.folders]
    out = (arguments.out or (sweeps[0].folder / "merged" if len(sweeps) > 1 else sweeps[0].folder)).absolute()
    mode = "disabled" if not arguments.wandb else os.environ.get("WANDB_MODE", "online")
    logger = {key: getattr(arguments, key) or sweeps[0].logger[key] for key in ("entity", "project")} | {"mode": mode}
    baseline = _baseline(arguments.baseline, sweeps)
    gathered = gather(sweeps, out, logger, say, baseline, for_paper=True, columns=arguments.columns)
    if gathered.drawn:
        print(f"Tables:  {out / 'table.md'} and table.tex")
        if any(out.glob("figures/*.pdf")):
            print(f"Figures: {out / 'figures'}")
    return status_of(gathered) or int(mode != "disabled" and not gathered.logged)
