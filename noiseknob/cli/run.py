"""`noiseknob run`: samples and scores one point or a sweep."""

import shlex
import sys
from argparse import Namespace
from dataclasses import replace

from omegaconf import OmegaConf

from noiseknob.api import check_request, run_sweep
from noiseknob.cli.parser import INFO_TOPICS
from noiseknob.cli.report import parse_baseline, report_failures, say
from noiseknob.config.compose import compose, first_config, print_info
from noiseknob.errors import UserError
from noiseknob.plugins.imports import import_paths
from noiseknob.reports.gather import ReportOutcome, report_sweeps
from noiseknob.run import session
from noiseknob.run.planning import SweepConfig
from noiseknob.run.preview import preview
from noiseknob.sweeps.sweep import Sweep

_NEXT_STEPS = """
For real images, run `noiseknob download coco100`, and add dataset=coco100 to this command.
For the paper's Table 1, which needs a GPU, download ldmseg and coco, and run experiment=table1."""


def compose_request(arguments: Namespace, multirun: bool) -> SweepConfig:
    """Return the config of the sweep that the arguments ask for, with the command line recorded in it."""
    request = compose(arguments.overrides, multirun, arguments.config_dir)
    return replace(request, command=arguments.command_line)


def gather_and_report(sweep: Sweep) -> int:
    """Write and print a finished sweep's tables and reports, and return the exit status."""
    return _report_status(sweep, report_sweeps([sweep], sweep.folder, sweep.logger, say))


def _report_status(sweep: Sweep, gathered: ReportOutcome) -> int:
    """Print how to publish offline W&B runs and what failed, and return the exit status."""
    if gathered.logged and sweep.logger["mode"] == "offline":
        folder = shlex.quote(str(sweep.folder))
        say(f"Weights & Biases logs were saved locally. To upload them: noiseknob report {folder} --wandb")
    return report_failures(gathered)


def _print_info(arguments: Namespace) -> None:
    topic, overrides = arguments.info, arguments.overrides
    if "=" in topic:  # `--info model=ldmseg` names no topic.
        topic, overrides = "all", [topic, *overrides]
    if topic not in INFO_TOPICS:
        raise UserError(f"--info {topic} is not known; choose one of: {', '.join(INFO_TOPICS)}")
    print_info(topic, overrides, arguments.config_dir)


def main(arguments: Namespace) -> int:
    """Run the sweep that the overrides describe, or print its config. Return the exit status."""
    with session.command(import_paths(arguments.config_dir)) as runner:
        if arguments.info:
            _print_info(arguments)
            return 0
        if arguments.cfg or arguments.resolve:
            part, overrides = arguments.cfg or "job", arguments.overrides
            config = first_config(overrides, arguments.multirun, arguments.config_dir, part, arguments.resolve)
            print(OmegaConf.to_yaml(config), end="")
            return 0
        request = replace(compose_request(arguments, arguments.multirun), baseline=parse_baseline(arguments.baseline))
        if arguments.dry_run:
            request = replace(request, dry_run=True)
            print(*preview(check_request(request, runner), request, runner.components), sep="\n")
            return 0
        try:
            sweep, gathered = run_sweep(request, runner, say)
        except KeyboardInterrupt:
            if request.launcher and request.launcher.cluster == "slurm":
                print("Submitted jobs keep running; scancel ends them.", file=sys.stderr)
            raise
    status = _report_status(sweep, gathered)
    if status == 0 and all(
        (point.choices["model"], point.choices["dataset"]) == ("mini", "scenes") for point in sweep.points
    ):
        say(_NEXT_STEPS)
    return status
