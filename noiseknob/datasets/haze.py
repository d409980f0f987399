"""Synthetic haze, thickest at the centre: J = I t + A (1 - t), with A = 0.5 and t = exp(-beta d)."""

import numpy as np

from noiseknob.datasets.base import Picture

_STRIP_PIXELS = 2**15  # Pixels at a time, which keeps the float64 work in the CPU's cache.


def add_haze(image: Picture, beta: float, zoom: float = 1.0) -> Picture:
    """Return an RGB image with haze of density `beta`. At 0 it returns the image itself.

    For a thumbnail, `zoom` is how many times larger the original is, so that both get the same haze.
    """
    if beta == 0:
        return image
    rows, cols = image.shape[:2]
    dx_squared, dy_squared = (np.arange(cols) - cols // 2) ** 2.0, (np.arange(rows)[:, None] - rows // 2) ** 2.0
    hazy, strip_rows = np.empty_like(image), max(1, _STRIP_PIXELS // cols)
    for top in range(0, rows, strip_rows):
        strip = slice(top, top + strip_rows)
        # Without the clamp, depth goes negative in the corners of large images and adds contrast there.
        depth = np.maximum(np.sqrt(zoom * max(rows, cols)) - 0.04 * zoom * np.sqrt(dy_squared[strip] + dx_squared), 0)
        transmission = np.exp(-beta * depth)
        airlight = 127.5 * (1 - transmission)
        for channel in range(3):
            hazy[strip, :, channel] = image[strip, :, channel] * transmission + airlight  # Truncates.
    return hazy
