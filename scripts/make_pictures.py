"""Draws the figures in the docs.

python scripts/make_pictures.py mini SWEEP_FOLDER docs/mini.png     from the folder of `make sweep`
python scripts/make_pictures.py budget SWEEP_FOLDER docs/budget.png from that of experiment=budget
python scripts/make_pictures.py cifar docs/cifar.png
python scripts/make_pictures.py overlays docs/overlays.jpg
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

import noiseknob
from noiseknob.analysis.comparison import Comparison
from noiseknob.analysis.rows import grouped
from noiseknob.reports.charts import colour
from noiseknob.reports.examples import Examples
from noiseknob.reports.figures import STYLE, grid
from noiseknob.sweeps.sweep import Sweep
from noiseknob.tasks.segmentation.drawing import overlay


def mini(folder: str) -> Figure:
    """Draw the predictions at five values of `lam`, for the three scenes whose PQ changes most."""
    comparison = Comparison([Sweep.open(Path(folder))])
    rows, examples = [comparison.rows[number] for number in (0, 2, 4, 6, 7)], Examples(comparison, on_input=True)
    items = list(examples.entries)[:3]
    predictions = [examples.pictures(row, items) for row in rows]
    truths = {item: view.panels[-1].picture() for item, view in examples.views(rows[0], items) if view.panels}
    cells = [[examples.thumbnails[item].picture, truths[item], *(each[item] for each in predictions)] for item in items]
    columns = ["scene", "ground truth", *(f"lam={row.labels['schedule.lam']}" for row in rows)]
    return grid(cells, [f"scene {item.id}" for item in items], columns)


def budget(folder: str) -> Figure:
    """Plot PQ against network passes, for single samples and ensembles."""
    rows = Comparison([Sweep.open(Path(folder))]).rows
    metric, figure = rows[0].point.metrics[0], Figure((5.6, 2.3))
    axes = figure.subplots()
    for same in grouped(rows, lambda row: (row.labels["sampler.ensemble"] > 1, row.labels["schedule.lam"])):
        merged, lam = same[0].labels["sampler.ensemble"] > 1, same[0].labels["schedule.lam"]
        curve = sorted((row.point.passes, row.value(metric)) for row in same)
        name = f"{'ensemble' if merged else 'one sample'}, lam {lam:g}"
        axes.plot(*zip(*curve, strict=True), "o-" if lam == 1 else "o--", color=colour(int(merged)), label=name)
    axes.set(xlabel="network passes for one image", ylabel="PQ", xscale="log")
    axes.set_title(f"Synthetic: model=mini on {rows[0].point.items} generated scenes", size=9, loc="left")
    axes.set_xticks(ticks := sorted({row.point.passes for row in rows}), map(str, ticks))
    axes.minorticks_off()
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    return figure


def cifar() -> Figure:
    """Draw CIFAR-10 samples for four seeds at six values of `lam`."""
    import torch
    from diffusers import DDIMPipeline

    pipe, lams, columns = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32"), (0.8, 0.9, 1.0, 1.1, 1.2, 1.3), []
    for lam in lams:
        pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam)
        generators = [torch.Generator().manual_seed(seed) for seed in range(4)]
        columns.append(pipe(4, generators, num_inference_steps=50, output_type="np").images)
    return grid(list(zip(*columns, strict=True)), [f"seed {seed}" for seed in range(4)], [f"lam={lam}" for lam in lams])


def overlays() -> Figure:
    """Draw `model=dinoseg`'s segments of scikit-image's public-domain samples, across `lam` and as an ensemble."""
    from skimage import data

    images = [data.astronaut()[:340], data.coffee(), data.rocket()]
    columns: dict[str, dict[str, float]] = {f"lam={lam}": {"schedule.lam": lam} for lam in (0.8, 1.0, 1.3, 1.5)}
    columns["10 × 5 steps, merged"] = {"sampler.steps": 5, "sampler.ensemble": 10}
    figure = Figure((12, 4.2))
    spacing = {"left": 0, "right": 1, "top": 0.95, "bottom": 0, "wspace": 0.02, "hspace": 0.02}
    panels = figure.subplots(len(images), 1 + len(columns), gridspec_kw=spacing)
    for row, image in zip(panels, images, strict=True):
        predictions = [np.asarray(noiseknob.predict(image, settings)) for settings in columns.values()]
        for axes, pixels in zip(row, [image, *(overlay(image, ids) for ids in predictions)], strict=True):
            axes.imshow(pixels, aspect="auto")
            axes.set_axis_off()
    for axes, title in zip(panels[0], ["input", *columns], strict=True):
        axes.set_title(title, size=11, pad=3)
    return figure


if __name__ == "__main__":
    name, *folders, target = sys.argv[1:]
    figures: dict[str, Callable[..., Figure]] = {"mini": mini, "budget": budget, "cifar": cifar, "overlays": overlays}
    with rc_context(STYLE if name == "budget" else None):
        figures[name](*folders).savefig(target, dpi=100, bbox_inches="tight")
