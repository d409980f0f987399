"""A model: a light description, checked without torch, and the network that it loads. See docs/extending.md."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from noiseknob.errors import UserError
from noiseknob.plugins.members import Members, dict_of, is_count, is_name, several
from noiseknob.sampling.plan import PREDICTIONS, Prediction, Sampler
from noiseknob.schedules.knobs import MODEL, Schedule
from noiseknob.schedules.tables import TABLES, Table, checked_table

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MAX_IMAGE_SIZE = 2048
NOTHING = "nothing"
INPUTS = ("image", "prompt", NOTHING)

Size = tuple[int, int]  # Rows and columns.
# An array; None for a blanked image; or a function that gives the array for the model's `thresholds`.
Decoded = NDArray[Any] | Callable[..., NDArray[Any]] | None
# From inputs and a generator for each, to outputs.
Generate = Callable[[Sequence[Any], list["torch.Generator"], Schedule, Sampler], Sequence[NDArray[Any] | None]]


class Fingerprint(NamedTuple):
    """What each stage depends on beyond the stages before it, as plain data. Files count by content."""

    encode: Any
    sample: Any = None
    decode: Any = None


class Model:
    """The members of a model's class, checked, with their defaults filled in."""

    def __init__(self, instance: Any) -> None:
        members = Members("model", instance)
        takes = members.value("takes", _names_inputs, '"image", "prompt", or None for no input')
        self.takes: tuple[str, ...] = tuple(takes) if isinstance(takes, tuple | list) else (takes or NOTHING,)
        self.gives: str = members.value("gives", is_name, '"segments", "picture", "depth" or a name of your own')
        self.load: Callable[[torch.device, torch.dtype], Any] = members.method("load", "device", "dtype")
        self.check: Callable[[bool], None] = members.method("check", "fetch", default=lambda fetch: None)
        self.fingerprint: Callable[[], Any] | None = members.method("fingerprint", default=None)
        numbers = dict_of(lambda value: isinstance(value, Real))
        self.thresholds: Mapping[str, float] = members.value("thresholds", numbers, "a dict of numbers", {})
        self.batch_sizes: Mapping[str, int] = members.value(
            "batch_sizes", dict_of(is_count), "a dict from device type to a count", {"cpu": 4, "cuda": 16}
        )
        self.cpu_workers: int = members.value("cpu_workers", is_count, "a count", 1)
        self.accepts: Callable[[str, Schedule, Sampler], None] = members.built_in("accepts", lambda *settings: None)
        self.cuts_short: Callable[[str], bool] = members.built_in("cuts_short", lambda prompt: False)

        wanted = f"{', '.join(TABLES)}, a function's dotted name, or an array of alpha_bar"
        schedule = members.value("schedule", _names_levels, wanted, "scaled_linear")
        self.schedule: str = schedule if isinstance(schedule, str) else MODEL  # The name of its training schedule.
        self.levels: Table | None = None if isinstance(schedule, str) else _own_table(schedule)

    @property
    def is_pipeline(self) -> bool:
        """Whether it holds its levels to itself, and goes from input to output in one call."""
        return self.schedule == MODEL and self.levels is None


class Network:
    """The members of what a model loads. Tensors come in as float32 on the network's device."""

    def __init__(self, instance: Any, takes_input: bool) -> None:
        members = Members("model's network", instance)
        self.latent_shape = tuple(members.value("latent_shape", several(is_count), "a tuple of sizes"))
        self.prediction: Prediction = members.choice("prediction", PREDICTIONS, "epsilon")
        self.encode: Callable[[Any], Any] = members.method("encode", "source") if takes_input else lambda source: None
        self.denoise: Callable[[Tensor, Tensor, Any, Tensor], Tensor]
        self.denoise = members.method("denoise", "x", "t", "condition", "x0_prev")
        self.decode: Callable[[Tensor, Size], Decoded] = members.method("decode", "latents", "size")


def generate_of(pipeline: Any) -> Generate:
    """The one member of what a pipeline's model loads."""
    return Members("model's pipeline", pipeline).method("generate", "inputs", "generators", "schedule", "sampler")


def _names_inputs(takes: Any) -> bool:
    return takes is None or takes in INPUTS or (bool(takes) and several(INPUTS.__contains__)(takes))


def _names_levels(schedule: Any) -> bool:
    return not isinstance(schedule, str) or schedule in (MODEL, *TABLES) or "." in schedule


def _own_table(schedule: Any) -> Table:
    try:
        return checked_table(schedule() if callable(schedule) else schedule, "the model's `schedule`")
    except (ValueError, TypeError) as error:
        raise UserError(f"{error}; correct the model's `schedule`") from error


def check_image_size(side: int) -> None:
    if side % 8 or not 8 <= side <= MAX_IMAGE_SIZE:
        raise ValueError(f"model.image_size must be a multiple of 8, at most {MAX_IMAGE_SIZE}, not {side}")
