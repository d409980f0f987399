"""What a model is: a light description, which can be checked without torch, and the network that it loads."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MAX_IMAGE_SIZE = 2048

Size = tuple[int, int]  # Rows and columns.
# An array; None for a blanked image; or a function that gives the array for the model's `thresholds`.
Decoded = NDArray[Any] | Callable[..., NDArray[Any]] | None


class Fingerprint(NamedTuple):
    """What each stage depends on beyond the stages before it, as plain data. Files count by content."""

    encode: Any
    sample: Any = None
    decode: Any = None


class Network(Protocol):
    """Tensors come in as float32 on the network's device. docs/extending.md lists the optional members."""

    @property
    def latent_shape(self) -> tuple[int, ...]: ...

    def encode(self, source: Any, /) -> "Tensor":
        """One picture or prompt to its condition."""

    def denoise(self, x: "Tensor", t: "Tensor", condition: "Tensor", x0_prev: "Tensor", /) -> "Tensor":
        """The noise in a batch of latents."""

    def decode(self, latents: "Tensor", size: Size, /) -> Decoded:
        """One item's final latents to its prediction. `size` is the picture's, or (0, 0) for a prompt."""


class Model(Protocol):
    @property
    def takes(self) -> str:
        """`image` or `prompt`."""

    @property
    def gives(self) -> str:
        """`segments`, `picture`, or any other name that an evaluator takes."""

    def load(self, device: "torch.device", dtype: "torch.dtype", /) -> Network: ...


def check_image_size(side: int) -> None:
    if side % 8 or not 8 <= side <= MAX_IMAGE_SIZE:
        raise ValueError(f"model.image_size must be a multiple of 8, at most {MAX_IMAGE_SIZE}, not {side}")
