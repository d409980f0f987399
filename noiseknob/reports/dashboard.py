"""Builds the W&B workspace that shows what `reports/wandb.py` logs."""

import re
from collections.abc import Sequence
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from noiseknob.errors import UserError
from noiseknob.reports.wandb import axis_name

# The metrics that each evaluator's section plots.
SECTIONS = {
    "panoptic": ("pq", "precision", "recall"),
    "semantic": ("miou", "dice", "boundary_iou", "accuracy", "ece"),
    "consistency": ("miou", "dice", "pooled_iou"),
    "xiqe": ("overall", "fidelity", "alignment", "aesthetics"),
    "xiqe_minigpt4": ("overall", "fidelity", "alignment", "aesthetics"),
    "vqascore": ("vqascore",),
    "distribution": ("kid", "fd", "precision", "recall", "density", "coverage", "vendi"),
    "diversity": ("diversity",),
    "depth": ("abs_rel", "delta1"),
}


def check_evaluators(evaluators: Sequence[str]) -> None:
    """Raise UserError if any of these evaluators has no section."""
    if unknown := [name for name in evaluators if name not in SECTIONS]:
        raise UserError(f"--evaluator {unknown[0]} has no section; choose among {', '.join(SECTIONS)}")


def _section(evaluator: str, key: str) -> Any:
    """Return an evaluator's section: each metric against `key`, and the first one's difference from the baseline."""
    metrics, axis = SECTIONS[evaluator], axis_name(key)
    curves = f"/{re.escape(key)}(,|$)"  # Matches the name of every curve along this key.
    shown = [
        panels.LinePlot(title=f"{name} against {key}", x=axis, metric_regex=f"^{name}{curves}") for name in metrics
    ]
    title = f"{metrics[0]} minus the baseline's, with its 95% interval"
    shown.append(panels.LinePlot(title=title, x=axis, metric_regex=f"^delta_{metrics[0]}(_low|_high)?{curves}"))
    if "precision" in metrics:
        x, y, z = (panels.SummaryMetric(name) for name in ("recall", "precision", axis))
        shown.append(panels.ScatterPlot(title="precision against recall", x=x, y=y, z=z))
    return workspaces.Section(name=evaluator, panels=shown, is_open=True)


def workspace(entity: str, project: str, evaluators: Sequence[str], key: str) -> Any:
    """Return a workspace with a section of curves over the swept `key` for each evaluator, and one of examples."""
    sections = [_section(evaluator, key.removeprefix("schedule.")) for evaluator in evaluators]
    examples = workspaces.Section(name="examples", panels=[panels.MediaBrowser(media_keys=["examples"])], is_open=True)
    return workspaces.Workspace(entity, project, name="noiseknob", sections=[*sections, examples])
