"""Synthetic haze, thickest at the centre: J = I t + A (1 - t), with A = 0.5 and t = exp(-beta d)."""

import numpy as np

from noiseknob.datasets.base import Picture

_STRIP = 2**15  # Pixels at a time, which keeps the float64 work in the CPU's cache.


def add_haze(picture: Picture, beta: float, zoom: float = 1.0) -> Picture:
    """Haze at the picture's own size, or, for a thumbnail, as on the `zoom` times larger original."""
    if beta == 0:
        return picture
    rows, cols = picture.shape[:2]
    across, down = (np.arange(cols) - cols // 2) ** 2.0, (np.arange(rows)[:, None] - rows // 2) ** 2.0
    hazy, height = np.empty_like(picture), max(1, _STRIP // cols)
    for top in range(0, rows, height):
        strip = slice(top, top + height)
        # Without the clamp, depth goes negative in the corners of large photos and adds contrast there.
        depth = np.maximum(np.sqrt(zoom * max(rows, cols)) - 0.04 * zoom * np.sqrt(down[strip] + across), 0)
        transmission = np.exp(-beta * depth)
        airlight = 127.5 * (1 - transmission)
        for channel in range(3):
            hazy[strip, :, channel] = picture[strip, :, channel] * transmission + airlight  # Truncates.
    return hazy
