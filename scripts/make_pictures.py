"""Draws the pictures of the docs.

python scripts/make_pictures.py mini SWEEP_FOLDER docs/mini.png     from the folder of `make sweep`
python scripts/make_pictures.py cifar docs/cifar.png
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

import noiseknob
from noiseknob.reports.compare import Comparison
from noiseknob.reports.examples import anchors, painted, photo_views
from noiseknob.reports.figures import grid
from noiseknob.sweeps.sweep import Sweep


def mini(folder: str) -> Figure:
    """The three scenes whose PQ changes most."""
    comparison = Comparison([Sweep.open(Path(folder))])
    rows, photos = [comparison.rows[number] for number in (0, 2, 4, 6, 7)], photo_views(comparison, 3)
    cells = []
    for photo, views in photos:
        maps = [photo.truth, *(views[row].prediction for row in rows)]
        cells.append([photo.picture, *(painted(ids, anchors(ids, photo.truth)) for ids in maps if ids is not None)])
    columns = ["scene", "ground truth", *(f"lam={row.labels['schedule.lam']}" for row in rows)]
    return grid(cells, [f"scene {photo.id}" for photo, _ in photos], columns)


def cifar() -> Figure:
    import torch
    from diffusers import DDIMPipeline

    pipe, lams, columns = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32"), (0.8, 0.9, 1.0, 1.1, 1.2, 1.3), []
    for lam in lams:
        pipe.scheduler = noiseknob.rescale(pipe.scheduler, lam)
        generators = [torch.Generator().manual_seed(seed) for seed in range(4)]
        columns.append(pipe(4, generators, num_inference_steps=50, output_type="np").images)
    return grid(list(zip(*columns, strict=True)), [f"seed {seed}" for seed in range(4)], [f"lam={lam}" for lam in lams])


if __name__ == "__main__":
    figure = mini(sys.argv[2]) if sys.argv[1] == "mini" else cifar()
    figure.savefig(sys.argv[-1], dpi=100, bbox_inches="tight")
