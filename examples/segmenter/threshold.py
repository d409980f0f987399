"""A baseline without learning: saves a mask for each image, by Otsu's threshold on its brightness."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def otsu(grey: NDArray[np.uint8]) -> int:
    """Return the level that splits the pixels into the two groups with the largest variance between them."""
    shares = np.bincount(grey.ravel(), minlength=256) / grey.size
    below, sums = np.cumsum(shares), np.cumsum(shares * np.arange(256))
    return int(np.argmax((sums[-1] * below - sums) ** 2 / np.maximum(below * (1 - below), 1e-9)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for path in sorted(arguments.images.glob("[!.]*.*")):
        grey = np.asarray(Image.open(path).convert("L"))
        Image.fromarray(grey > otsu(grey)).save(arguments.out / f"{path.stem}.png")


if __name__ == "__main__":
    main()
