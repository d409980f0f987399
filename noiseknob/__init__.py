"""Sample a pretrained diffusion model with `alpha_bar ** lam` in place of its training schedule."""

import importlib
import time
from typing import TYPE_CHECKING, Any

from noiseknob.errors import PointError, UserError

if TYPE_CHECKING:
    from noiseknob.api import SweepError, load, load_items, load_predictions, predict, report, sweep, unload
    from noiseknob.schedules.rescale import rescale

__all__ = [
    "PointError",
    "SweepError",
    "UserError",
    "load",
    "load_items",
    "load_predictions",
    "predict",
    "report",
    "rescale",
    "sweep",
    "unload",
]
IMPORTED_AT = time.time()  # A source file that is newer than this may not be the code that is running.


def __getattr__(name: str) -> Any:
    """Import the public functions on demand, so that the command line starts without NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'schedules.rescale' if name == 'rescale' else 'api'}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
