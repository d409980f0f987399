"""`noiseknob report`."""

import contextlib
import os
from argparse import Namespace
from typing import Any

from noiseknob.cli.gathering import gather
from noiseknob.errors import UserError
from noiseknob.sweeps.sweep import Sweep


def _baseline(texts: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"--baseline {text} must be KEY=VALUE, such as schedule.lam=1.1")
        settings[key] = {"true": True, "false": False, "null": None}.get(value, value)
        with contextlib.suppress(ValueError):
            settings[key] = float(value)
    return settings


def main(arguments: Namespace) -> int:
    sweeps = [Sweep.open(folder) for folder in arguments.folders]
    out = (arguments.out or (sweeps[0].folder / "merged" if len(sweeps) > 1 else sweeps[0].folder)).absolute()
    mode = "disabled" if not arguments.wandb else os.environ.get("WANDB_MODE", "online")
    logger = {key: getattr(arguments, key) or sweeps[0].logger[key] for key in ("entity", "project")} | {"mode": mode}
    finished, logged = gather(sweeps, out, logger, _baseline(arguments.baseline), for_paper=True)
    if (out / "table.md").exists():
        print(f"Tables:  {out / 'table.md'} and table.tex\nFigures: {out / 'figures'}")
    return 0 if finished and (logged or mode == "disabled") else 1
