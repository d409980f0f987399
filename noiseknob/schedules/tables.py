"""The `alpha_bar` tables: float64, one entry for each training timestep."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]

TRAIN_STEPS = 1000
BETA_START, BETA_END = 0.00085, 0.012


def scaled_linear() -> Table:
    """Return the table on which Stable Diffusion, LDMSeg and the mini model were trained."""
    return np.cumprod(1 - np.linspace(BETA_START**0.5, BETA_END**0.5, TRAIN_STEPS) ** 2)


def linear() -> Table:
    """Return the table of DDPM (Ho et al., arXiv:2006.11239), whose betas rise linearly."""
    return np.cumprod(1 - np.linspace(0.0001, 0.02, TRAIN_STEPS), dtype=np.float64)


def cosine() -> Table:
    """Return Nichol and Dhariwal's squared cosine table, with offset 0.008 and betas capped at 0.999."""
    curve = np.cos((np.linspace(0, 1, TRAIN_STEPS + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.cumprod(np.maximum(curve[1:] / curve[:-1], 0.001))


def geodiff_sigmoid() -> Table:
    """Return the table whose betas follow GeoDiff's sigmoid between Stable Diffusion's first and last beta."""
    ramp = 1 / (1 + np.exp(-np.linspace(-6, 6, TRAIN_STEPS)))
    return np.cumprod(1 - (BETA_START + ramp * (BETA_END - BETA_START)))


TABLES = {table.__name__: table for table in (scaled_linear, cosine, geodiff_sigmoid, linear)}


def checked_table(values: Any, source: str) -> Table:
    """Return `values` as a float64 table. `source` names their origin in the error message.

    Raises:
        ValueError: Unless they are a vector strictly between 0 and 1 whose last value is no larger than its first.
    """
    table = np.asarray(values, np.float64)
    if table.ndim != 1 or not len(table) or not ((table > 0) & (table < 1)).all() or table[0] < table[-1]:
        raise ValueError(f"{source} must give alpha_bar for each timestep: falling values between 0 and 1")
    return table
