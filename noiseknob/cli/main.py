"""The `noiseknob` command. Each subcommand's module is imported only when it runs."""

import argparse
import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from noiseknob.errors import UserError, one_line

_DOWNLOADS = (
    *("coco", "ade20k", "drawbench", "cifar10", "nyu"),
    *("ldmseg", "sd15", "diffusers", "marigold", "judge", "features"),
)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("noiseknob", description="Sample a diffusion model with alpha_bar ** lam.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example: noiseknob {name} {example}"
        return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)

    run = command("run", "sample and score one point, or with -m a sweep", "-m schedule.lam=1.0,1.3 dataset.limit=32")
    tune = command("tune", "choose lam on half of the items, report it on the other half", "--metric precision")
    for composed in (run, tune):
        composed.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides; see docs/config.md")
        composed.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
        composed.add_argument("-cd", "--config-dir", type=Path, help="a folder with your own YAML and Python files")
    run.add_argument("-c", "--cfg", choices=["job"], help="print the first point's config, and stop")
    tune.add_argument("--metric", help="the metric to choose by (default: the evaluator's first)")
    tune.add_argument("--passes", type=int, metavar="N", help="the most passes of the network for one item")

    pq = command("pq", "panoptic quality of prediction files", "gt.json a.json b.json --class-agnostic")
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

    export = command("export", "write a sweep's predictions in COCO's formats", "outputs/my-sweep")
    export.add_argument("folder", type=Path, metavar="DIR")

    report = command("report", "make tables, plots and report.html from sweep folders", "outputs/a outputs/b")
    report.add_argument("folders", type=Path, nargs="+", metavar="DIR")
    report.add_argument(
        "--baseline", action="append", default=[], metavar="KEY=VALUE", help="compare with these points"
    )
    report.add_argument("--out", type=Path, help="where to write (default: DIR, or for several the first DIR/merged)")
    report.add_argument("--columns", type=_names, metavar="A,B,C", help="the columns of table.tex and table.md")
    report.add_argument("--wandb", action="store_true", help="also publish to W&B")

    download = command("download", "fetch a data set or weights", "coco")
    download.add_argument("what", choices=_DOWNLOADS)
    download.add_argument("--id", help="for what comes from the Hub: another Hub id than the default")

    dashboard = command("dashboard", "make the W&B workspace", "--entity my-team")
    for logged in (report, dashboard):
        logged.add_argument("--entity", help="the W&B user or team")
        logged.add_argument("--project", help="the W&B project")
    dashboard.add_argument("--evaluator", nargs="+", default=["panoptic"], help="a section for each of these")
    dashboard.add_argument("--dry-run", action="store_true", help="print the workspace as JSON, and send nothing")
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser, commands = _parser()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)
    arguments = commands[argv[0]].parse_intermixed_args(argv[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks a letter must not cost the table.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; our own limit is lower.
    warnings.filterwarnings("ignore", "Glyph .* missing from")
    try:
        return int(importlib.import_module(f"noiseknob.cli.{argv[0]}").main(arguments))
    except (UserError, OSError) as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept, and the same command goes on from there.", file=sys.stderr)
        return 130
