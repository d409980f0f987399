"""Sample a pretrained diffusion model with `alpha_bar ** lam` in place of its training schedule."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from noiseknob.schedules.adapter import rescale

__all__ = ["rescale"]


def __getattr__(name: str) -> Any:
    if name == "rescale":  # Imported on demand, so that the command line starts without NumPy.
        from noiseknob.schedules.adapter import rescale

        return rescale
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
