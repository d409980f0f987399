"""The W&B workspace that shows what `wandb_runs` logs."""

from collections.abc import Sequence
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

SECTIONS = {
    "panoptic": ("pq", "precision", "recall"),
    "consistency": ("miou", "dice", "pooled_iou"),
    "xiqe": ("overall", "fidelity", "alignment", "aesthetics"),
    "vqascore": ("vqascore",),
}


def _section(evaluator: str) -> Any:
    metrics = SECTIONS[evaluator]
    shown = [panels.LinePlot(title=f"{name} against lam", x="lam", metric_regex=f"^{name}/lam") for name in metrics]
    title = f"{metrics[0]} less the baseline's, with its 95% interval"
    shown.append(panels.LinePlot(title=title, x="lam", metric_regex=f"^delta_{metrics[0]}(_low|_high)?/lam"))
    if "precision" in metrics:
        x, y, z = (panels.SummaryMetric(name) for name in ("recall", "precision", "lam"))
        shown.append(panels.ScatterPlot(title="precision against recall", x=x, y=y, z=z))
    return workspaces.Section(name=evaluator, panels=shown, is_open=True)


def workspace(entity: str, project: str, evaluators: Sequence[str]) -> Any:
    examples = workspaces.Section(name="examples", panels=[panels.MediaBrowser(media_keys=["examples"])], is_open=True)
    return workspaces.Workspace(entity, project, name="noiseknob", sections=[*map(_section, evaluators), examples])
