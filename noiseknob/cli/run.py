"""`noiseknob run`."""

import contextlib
import shlex
import sys
from argparse import Namespace

from omegaconf import OmegaConf

from noiseknob.cli.gathering import gather
from noiseknob.config.compose import compose
from noiseknob.errors import UserError
from noiseknob.execution.planning import check_sweep, execute
from noiseknob.execution.point import GROUPS
from noiseknob.execution.runner import Runner
from noiseknob.reports.compare import Comparison
from noiseknob.reports.tables import csv_text
from noiseknob.sweeps.folder import claim
from noiseknob.sweeps.sweep import Sweep
from noiseknob.sweeps.views import Views

_REAL_TABLE = """
This was the embedded model. For the paper's Table 1, on a GPU:
  noiseknob download ldmseg
  noiseknob download coco
  noiseknob run experiment=verify
  noiseknob run -m schedule.lam=0.8,0.9,1.0,1.1,1.2,1.3,1.4,1.5 model=ldmseg dataset=coco"""


def conclude(sweep: Sweep) -> int:
    finished, logged = gather([sweep], sweep.folder, sweep.logger, {})
    if logged and sweep.logger["mode"] == "offline":
        print(f"W&B runs were kept offline. To publish them: noiseknob report {shlex.quote(str(sweep.folder))} --wandb")
    return 0 if finished else 1


def main(arguments: Namespace) -> int:
    request = compose(arguments.overrides, arguments.multirun, arguments.config_dir)
    if arguments.cfg:
        print(OmegaConf.to_yaml({group: request.points[0][group] for group in GROUPS}), end="")
        return 0
    runner = Runner()
    sweep = check_sweep(request, runner.components)
    with claim(sweep):
        try:
            with runner:
                execute(sweep, request.launcher, runner)
        except (KeyboardInterrupt, UserError) as error:
            _salvage(sweep)
            if isinstance(error, KeyboardInterrupt) and request.launcher and request.launcher.cluster == "slurm":
                print("Submitted jobs go on; scancel ends them.", file=sys.stderr)
            raise
        status = conclude(sweep)
    if status == 0 and all(point.choices["model"] == "mini" for point in sweep.points):
        print(_REAL_TABLE)
    return status


def _salvage(sweep: Sweep) -> None:
    """results.csv for the points that did finish, unless the sweep stopped before it was frozen."""
    with contextlib.suppress(UserError):
        if Sweep.open(sweep.folder).id == sweep.id:
            comparison = Comparison([sweep])
            if len(comparison.unfinished) < len(comparison.rows):
                Views(sweep.folder, [sweep]).write("results.csv", csv_text(comparison, comparison.rows))
