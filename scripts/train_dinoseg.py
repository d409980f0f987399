"""Trains `model=dinoseg` on a data set in COCO's layout, under the training schedule (`lam` 1) alone.

python -m scripts.train_dinoseg COCO_FOLDER weights.safetensors

The grouping head is trained first, then the denoiser on its embeddings, and then the upsampler. See docs/dinoseg.md.
"""

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from noiseknob.datasets.coco import coco
from noiseknob.errors import UserError
from noiseknob.hub import component_digest
from noiseknob.models.dinoseg.decoder import FINE_GRID, GUIDE_SIZE, SUBCELLS, split_into_cells
from noiseknob.models.dinoseg.denoiser import BITS, LATENT_SCALE
from noiseknob.models.dinoseg.encoder import GRID, Condition, PatchFeatures, cluster_cells, pair_logits
from noiseknob.models.dinoseg.model import FEATURES, checkpoint_metadata
from noiseknob.models.dinoseg.network import DinoSegNetwork
from noiseknob.models.dinov2 import read_dinov2_config
from noiseknob.processes import keep_freed_memory
from scripts.coco_views import CROWD, UNLABELLED, Source, ViewMaker, Views
from scripts.training import fit, noised_example

_LABELS = CROWD + 1
_ANCHORS = 128  # In each view, the head's loss compares so many cells with all the others.
_STATISTICS_VIEWS = 64  # The features are standardised by the mean and deviation of so many views.


def subcell_labels(labels: Tensor) -> Tensor:
    """Return the labels of each cell's subcells, as (batch, CELLS, SUBCELLS ** 2). The pixel of each is random."""
    step = GUIDE_SIZE // FINE_GRID
    row, col = torch.randint(step, (2,)).tolist()
    return split_into_cells(labels[:, row::step, col::step])


def label_counts(labels: Tensor) -> Tensor:
    """Count each label along the last axis, which becomes one of length `_LABELS`."""
    counts = torch.zeros(*labels.shape[:-1], _LABELS, device=labels.device)
    return counts.scatter_add_(-1, labels, torch.ones_like(labels, dtype=torch.float32))


def majority_labels(subcells: Tensor) -> Tensor:
    """Return each cell's most common label, as (batch, CELLS). In a close vote, a segment beats unlabelled pixels."""
    counts = label_counts(subcells)
    counts[..., UNLABELLED] *= 0.8
    return counts.argmax(-1)


def size_weights(labels: Tensor, power: float) -> Tensor:
    """Weight each of the labels (batch, positions) by its count to `-power`, since PQ counts small segments too."""
    return label_counts(labels).gather(1, labels) ** -power


def is_segment(labels: Tensor) -> Tensor:
    return (labels != UNLABELLED) & (labels != CROWD)


def head_loss(net: DinoSegNetwork, views: Views) -> Tensor:
    """Return the cross-entropy and the Dice loss of the segment that the head predicts around random cells."""
    cells, labels = net.head(views.features, views.pixels), majority_labels(subcell_labels(views.labels))
    weights = size_weights(labels, 0.6)
    chances = weights * is_segment(labels)
    anchors = torch.multinomial(chances + 1e-9, _ANCHORS, replacement=True)
    anchor_weights = chances.sum(1, keepdim=True).sqrt() * is_segment(labels).gather(1, anchors)

    logits = pair_logits(cells.take_along_dim(anchors[..., None], 1), cells).clamp(min=-30)
    same, counted = (labels.gather(1, anchors)[..., None] == labels[:, None]).float(), (labels != CROWD)[:, None]
    weights = F.normalize(weights[:, None] * counted, p=1, dim=-1)
    entropy = (F.binary_cross_entropy_with_logits(logits, same, reduction="none") * weights).sum(-1)
    masks = logits.sigmoid() * counted
    dice = 1 - (2 * (masks * same).sum(-1) + 1) / (masks.sum(-1) + same.sum(-1) + 1)
    return weighted_mean(4 * entropy + dice, anchor_weights)


def denoiser_loss(net: DinoSegNetwork, condition: Condition, subcells: Tensor) -> Tensor:
    """Return the cross-entropy of the bits. Each label gets a new random code, and a cell its subcells' mean."""
    codes = torch.randint(2, (len(subcells), _LABELS, BITS), device=subcells.device).float()
    bits = label_counts(subcells) @ codes / SUBCELLS**2

    def denoise(x: Tensor, t: Tensor, x0_prev: Tensor) -> Tensor:
        return net.denoiser(x, t, Condition(*(part[: len(x)] for part in condition)), x0_prev)

    example = noised_example(LATENT_SCALE * (2 * bits - 1), net.denoiser.alpha_bar, 0.5, denoise)
    logits = net.denoiser.bit_logits(example.x, example.t, condition, example.x0_prev)
    labels = majority_labels(subcells)
    entropy = F.binary_cross_entropy_with_logits(logits, bits, reduction="none").mean(-1)
    return weighted_mean(entropy, size_weights(labels, 0.5) * is_segment(labels))


def displaced_labels(labels: Tensor) -> Tensor:
    """Return the label near the centre of each cell, as (batch, CELLS), with borders as inexact as a sample's."""
    batch, device = len(labels), labels.device
    smooth = F.interpolate(torch.randn(batch, 2, 12, 12, device=device), (GRID, GRID), mode="bilinear").flatten(2).mT
    shifts = (1.4 * smooth + 0.7 * torch.randn_like(smooth)) * torch.rand(batch, 1, 1, device=device)  # In cells.
    centres = torch.cartesian_prod(*[torch.arange(GRID, device=device) + 0.5] * 2)
    rows, cols = ((centres + shifts) * (GUIDE_SIZE / GRID)).long().clamp(0, GUIDE_SIZE - 1).unbind(-1)
    return labels.flatten(1).gather(1, rows * GUIDE_SIZE + cols)


def upsampler_loss(net: DinoSegNetwork, views: Views) -> Tensor:
    """Return the cross-entropy of the subcells' labels, as upsampled from displaced labels of the cells."""
    subcells = subcell_labels(views.labels)
    same = subcells[..., None] == displaced_labels(views.labels)[:, net.upsampler.window][:, :, None]
    is_background = (subcells == UNLABELLED) & ~views.has_stuff[:, None, None]
    counted = same.any(-1) & (is_segment(subcells) | is_background)
    entropy = -((net.upsampler(views.pixels) * same).sum(-1) + 1e-3).log()
    return weighted_mean(entropy, counted * size_weights(subcells.flatten(1), 0.3).view_as(counted))


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)


def training_images(root: Path, split: str, instances: str | None) -> list[Source]:
    """Return the images of a panoptic split, and of a split with instances alone. The first count twice as often."""
    panoptic = coco(root, split)
    sources = [Source(panoptic, id_, has_stuff=True) for id_ in sorted(panoptic.ids())]
    if instances:
        things = coco(root, instances, root / f"annotations/instances_{instances}.json", exif="ignore")
        sources = 2 * sources + [Source(things, id_, has_stuff=False) for id_ in sorted(things.ids())]
    return sources


def train(args: argparse.Namespace) -> None:
    """Train the three networks in turn, and save them to `args.out`."""
    sources = training_images(args.root, args.split, args.instances)
    metadata = checkpoint_metadata(read_dinov2_config(FEATURES, args.features, fetch=True))
    folder, device = FEATURES.locate(args.features), torch.device(args.device)
    features = PatchFeatures(folder, device)
    make_views = ViewMaker(sources, features, args.cache / component_digest(folder) if args.cache else None)
    net = DinoSegNetwork(features.channels).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    fit_part = functools.partial(fit, net=net, out=args.out, metadata=metadata)

    def batches(size: int) -> Iterator[Sequence[int]]:
        while True:
            yield torch.randint(len(sources) * args.views, (size,)).tolist()

    @functools.lru_cache(maxsize=None if args.cache else 0)  # Cached views come up many times.
    @torch.no_grad()
    def encoded(number: int) -> tuple[Tensor, ...]:
        views = make_views([number])
        return *cluster_cells(net.head(views.features, views.pixels)), views.labels.to(torch.uint8)

    def denoiser_losses() -> Iterator[Tensor]:
        for numbers in batches(2 * args.batch_size):
            *condition, labels = map(torch.cat, zip(*map(encoded, numbers), strict=True))
            yield denoiser_loss(net, Condition(*condition), subcell_labels(labels.long()))

    sample = torch.cat([make_views([number]).features[0] for number in next(batches(_STATISTICS_VIEWS))]).float()
    net.head.mean, net.head.std = sample.mean(0), sample.std(0).clamp(min=1e-3)
    losses = (head_loss(net, make_views(numbers)) for numbers in batches(args.batch_size))
    fit_part("head", parameters=net.head.parameters(), losses=losses, steps=args.head_steps, weight_decay=0.05)
    net.head.eval()
    fit_part("denoiser", parameters=net.denoiser.parameters(), losses=denoiser_losses(), steps=args.denoiser_steps)
    losses = (upsampler_loss(net, make_views(numbers)) for numbers in batches(args.batch_size))
    fit_part("upsampler", parameters=net.upsampler.parameters(), losses=losses, steps=args.upsampler_steps)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="the folder that holds annotations/ and the images' folders")
    parser.add_argument("out", type=Path, help="the checkpoint to write; it must not exist")
    parser.add_argument("--split", default="train2017", help="the split with panoptic labels")
    parser.add_argument("--instances", metavar="SPLIT", help="a further split, with annotations/instances_SPLIT.json")
    parser.add_argument("--features", default=FEATURES.default, help="the Hub id or folder of a DINOv2 model")
    parser.add_argument("--views", type=int, default=10**6, help="how many augmented views each image has")
    parser.add_argument("--cache", type=Path, help="a folder that keeps each view's features, at 3.6 MB a view")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-size", type=int, default=8, help="the denoiser takes twice as many")
    parser.add_argument("--head-steps", type=int, default=4000)
    parser.add_argument("--denoiser-steps", type=int, default=2000)
    parser.add_argument("--upsampler-steps", type=int, default=2000)
    args = parser.parse_args(arguments)
    if args.out.exists():
        parser.error(f"{args.out} exists; remove it, or name another file")
    if args.cache and args.views == parser.get_default("views"):
        parser.error("--cache needs a small number of --views, such as 6")
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    try:
        train(args)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
