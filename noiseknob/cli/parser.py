"""The commands and their options. It imports no library, so that `--help` starts at once."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from noiseknob.cli import completion
from noiseknob.config.groups import choices

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_DOWNLOADS = (
    *("coco", "coco100", "ade20k", "drawbench", "cifar10", "nyu"),
    *("dinoseg", "ldmseg", "sd15", "diffusers", "marigold", "judge", "minigpt4", "features"),
)


def _comma_separated(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version

        print(f"noiseknob {version('noiseknob')}")
        parser.exit()


class _PrintShellCompletion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: Any, wanted: Any, *__: Any) -> None:
        from argcomplete import shellcode

        print(shellcode(["noiseknob"], shell=wanted.removeprefix("install=")))
        parser.exit()


def _groups_help(config_dir: Path | None) -> str:
    """Return the part of `--help` that lists each config group's choices."""
    lines = [
        textwrap.fill(", ".join(names), 100, initial_indent=f"  {group:<16}", subsequent_indent=" " * 18)
        for group, names in choices(config_dir).items()
    ]
    keys = "To see the keys that the choices have, and those of sampler, runtime and paths: noiseknob run --cfg job"
    return "\n".join(["config groups (choose with GROUP=NAME):", *lines, "", keys])


def parsers(config_dir: Path | None) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top-level parser, and each command's parser by name. The help lists `config_dir`'s choices too."""
    groups, raw = _groups_help(config_dir), argparse.RawDescriptionHelpFormatter
    purpose = "Sample a diffusion model with alpha_bar ** lam."
    parser = argparse.ArgumentParser("noiseknob", description=purpose, epilog=groups, formatter_class=raw)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, purpose: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example: noiseknob {name} {example}"
        return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, formatter_class=raw)

    def add_command_with_overrides(
        name: str, purpose: str, example: str, metavar: str = "KEY=VALUE"
    ) -> argparse.ArgumentParser:
        subparser = add_command(name, purpose, f"{example}\n\n{groups}")
        overrides: Any = subparser.add_argument("overrides", nargs="*", metavar=metavar, help="see docs/config.md")
        overrides.completer = completion.overrides
        subparser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
        subparser.add_argument("-cd", "--config-dir", type=Path, help="a folder with your own YAML and Python files")
        return subparser

    run = add_command_with_overrides(
        "run", "sample and score one point, or with -m a sweep", "-m schedule.lam=1.0,1.3 dataset.limit=32"
    )
    run.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the first point's config, and stop")
    run.add_argument(
        "--dry-run", action="store_true", help="check everything, print the points and any sbatch script, and stop"
    )
    run.add_argument("--resolve", action="store_true", help="print that config with its interpolations filled in")
    run.add_argument(
        "-i", "--info", nargs="?", const="all", metavar="TOPIC", help=f"print Hydra's info on: {', '.join(INFO_TOPICS)}"
    )
    for entry in (parser, run):  # `python run.py` is `run`.
        entry.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
        entry.add_argument(
            *("-sc", "--shell-completion"),
            action=_PrintShellCompletion,
            choices=[f"install={shell}" for shell in ("bash", "zsh", "fish")],
            metavar="install=SHELL",
            help='tab completion for bash, zsh or fish: eval "$(noiseknob -sc install=bash)"',
        )

    tune = add_command_with_overrides(
        "tune",
        "choose settings on half of the items, report them on the other half",
        "--passes 50 schedule.lam=1.0,1.3 sampler.steps=5,50 sampler.ensemble=1,10",
    )
    tune.add_argument("--metric", help="the metric to choose by (default: the evaluator's first)")
    tune.add_argument(
        "--passes", type=int, metavar="N", help="try only settings with at most N passes per item (steps * ensemble)"
    )
    add_command_with_overrides(
        "predict", "write an overlay and an id map for each image", "a.jpg schedule.lam=1.3", "IMAGE|KEY=VALUE"
    )

    ls = add_command("ls", "list past sweeps", "outputs")
    ls.add_argument("folders", type=Path, nargs="*", metavar="DIR", help="default: ./outputs, and every sweep you ran")

    store = add_command("store", "show the store's size by model and stage, or prune it", "--prune --older-than 30")
    store.add_argument("--model", action="append", default=[], help="only this model's results; may be repeated")
    store.add_argument("--stage", action="append", default=[], help="only this stage; may be repeated")
    store.add_argument("--older-than", type=float, metavar="DAYS", help="only results unused for this many days")
    store.add_argument("--prune", action="store_true", help="delete what is shown, after asking")
    store.add_argument("-y", "--yes", action="store_true", help="do not ask")
    store.add_argument("--cache", type=Path, metavar="DIR", help="the store's folder, if you set paths.cache")

    pq = add_command("pq", "panoptic quality of prediction files", "gt.json a.json b.json --class-agnostic")
    pq.add_argument("truth", type=Path, metavar="GT.json", help="its PNGs are in the folder GT")
    pq.add_argument(
        "predictions", type=Path, nargs="+", metavar="PRED.json", help="later ones are compared with the first"
    )
    pq.add_argument("--truth-pngs", type=Path, metavar="DIR", help="the folder of the ground truth's PNGs")
    pq.add_argument(
        "--pngs", type=Path, action="append", metavar="DIR", help="the folder of a prediction's PNGs; once for each"
    )
    pq.add_argument("--class-agnostic", action="store_true", help="treat all categories as one")
    pq.add_argument("--json", action="store_true", help="print one JSON object")

    export = add_command("export", "write a sweep's predictions for other tools", "outputs/my-sweep")
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument(
        "-cd", "--config-dir", type=Path, help="the folder of your own task, whose export() is then run"
    )

    report = add_command("report", "make tables, plots and report.html from sweep folders", "outputs/a outputs/b")
    report.add_argument("folders", type=Path, nargs="+", metavar="DIR")
    for comparing in (run, report):
        comparing.add_argument(
            "--baseline", action="append", default=[], metavar="KEY=VALUE", help="compare with these points"
        )
    report.add_argument("--out", type=Path, help="where to write (default: DIR, or for several the first DIR/merged)")
    report.add_argument(
        "--columns", type=_comma_separated, metavar="A,B,C", help="the columns of table.tex and table.md"
    )
    report.add_argument("--wandb", action="store_true", help="also publish to W&B")

    download = add_command("download", "fetch a data set or weights", "coco")
    download.add_argument("what", choices=_DOWNLOADS)
    download.add_argument(
        "--id", help="for downloads from the Hub: a Hub id to use instead of the default; or minigpt4-7b"
    )

    dashboard = add_command("dashboard", "make the W&B workspace", "--entity my-team")
    for logged in (report, dashboard):
        logged.add_argument("--entity", help="the W&B user or team")
        logged.add_argument("--project", help="the W&B project")
    dashboard.add_argument("--evaluator", nargs="+", default=["panoptic"], help="a section for each of these")
    dashboard.add_argument(
        "--key", default="lam", help="the swept key that the curves run over, such as sampler.steps or passes"
    )
    dashboard.add_argument("--dry-run", action="store_true", help="print the workspace as JSON, and send nothing")
    return parser, commands.choices
