"""The model interface: a light description that is checked without torch, and the network that it loads.

See docs/extending.md.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from noiseknob.errors import UserError
from noiseknob.plugins.members import Members, dict_of, is_count, is_name, is_number, list_of
from noiseknob.sampling.plan import PREDICTION_TYPES, PredictionType, Sampler
from noiseknob.schedules.knobs import MODEL, Schedule
from noiseknob.schedules.tables import TABLES, Table, checked_table

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MAX_IMAGE_SIZE = 2048
WORKING_BYTES = 4 * 2**30  # An estimate of the GPU memory that a model needs beyond its weights, for one item.
NOTHING = "nothing"
INPUTS = ("image", "prompt", NOTHING)

Size = tuple[int, int]  # Rows and columns.
# An array; None for a blanked image; or a function from the model's `thresholds` to the array.
Decoded = NDArray[Any] | Callable[..., NDArray[Any]] | None
Generate = Callable[[Sequence[Any], list["torch.Generator"], Schedule, Sampler], Sequence[NDArray[Any] | None]]


class Fingerprint(NamedTuple):
    """What each stage depends on beyond the stages before it, as plain data. Files count by their content."""

    encode: Any
    sample: Any = None
    decode: Any = None

    @classmethod
    def of(cls, value: Any) -> "Fingerprint":
        """Return what a `fingerprint()` method gave. Any other value than a `Fingerprint` counts for all stages."""
        return value if isinstance(value, cls) else cls(value)


class Model:
    """The checked members of a model, with their defaults filled in."""

    def __init__(self, instance: Any) -> None:
        self.instance, members = instance, Members("model", instance)
        takes = members.value("takes", _names_inputs, '"image", "prompt", or None for no input')
        self.takes: tuple[str, ...] = tuple(takes) if isinstance(takes, tuple | list) else (takes or NOTHING,)
        outputs = '"segments", "classes", "picture", "depth", a name of your own, or a subclass of Task'
        self.gives: Any = members.value("gives", lambda gives: is_name(gives) or inspect.isclass(gives), outputs)
        self.thresholds: Mapping[str, float] = members.value("thresholds", dict_of(is_number), "a dict of numbers", {})
        self.batch_sizes: Mapping[str, int] = members.value(
            "batch_sizes", dict_of(is_count), "a dict from device type to a count", {"cpu": 4, "cuda": 16}
        )
        self.cpu_workers: int = members.value("cpu_workers", is_count, "a count", 1)
        self.is_pipeline = bool(members.choice("is_pipeline", (True, False), False))

        self.open_outputs: Callable[[Sequence[Mapping[str, Any]]], Any] | None = members.hook("open_outputs", "items")
        if not self.open_outputs:
            self.load_takes_offload = _third_parameter(getattr(instance, "load", None)) == "offload"
            parameters = ("device", "dtype", "offload") if self.load_takes_offload else ("device", "dtype")
            self.load: Callable[..., Any] = members.method("load", *parameters)
        self.half_precision: Callable[[], str] = members.hook("half_precision", default=lambda: "float16")
        self.weight_count: Callable[[], int] = members.hook("weight_count", default=lambda: 0)
        self.falls_back_to_cpu = bool(members.choice("falls_back_to_cpu", (True, False), False))
        self.must_change_outputs: Sequence[str] = members.value(
            "must_change_outputs", list_of(is_name), "a list of arguments", ()
        )
        self.check: Callable[[bool], None] = members.method("check", "fetch", default=lambda fetch: None)
        self.fingerprint: Callable[[], Any] | None = members.method("fingerprint", default=None)
        self.accepts: Callable[[str, Schedule, Sampler], None]
        self.accepts = members.hook("accepts", "takes", "schedule", "sampler", default=lambda *settings: None)
        self.cuts_short: Callable[[str], bool] = members.hook("cuts_short", "prompt", default=lambda prompt: False)

        wanted = f"what it was trained on: {', '.join(TABLES)}, a function's dotted name, or an array of alpha_bar"
        schedule = members.value("schedule", _names_levels, wanted, None)
        if self.is_pipeline and (schedule is not None or self.thresholds):
            member = "thresholds" if self.thresholds else "schedule"
            raise UserError(f"{members.owner} has `is_pipeline`, so its `{member}` would have no effect; remove one")
        if schedule is None:
            schedule = MODEL if self.is_pipeline else "scaled_linear"
        self.schedule: str = schedule if isinstance(schedule, str) else MODEL  # The name of its training schedule.
        self.levels: Table | None = None if isinstance(schedule, str) else _own_table(schedule)


class Network:
    """The checked members of what a model loads. Tensors come in as float32 on the network's device."""

    def __init__(self, instance: Any, model: Model) -> None:
        members = Members("model's network", instance)
        self.latent_shape = tuple(members.value("latent_shape", list_of(is_count), "a tuple of sizes"))
        self.prediction: PredictionType = members.choice("prediction", PREDICTION_TYPES, "epsilon")
        self.encode: Callable[[Any], Any]
        self.encode = members.method("encode", "source") if model.takes != (NOTHING,) else lambda source: None
        self.denoise: Callable[[Tensor, Tensor, Any, Tensor], Tensor]
        self.denoise = members.method("denoise", "x", "t", "condition", "x0_prev")
        self.decode_takes_image = _third_parameter(getattr(instance, "decode", None)) == "image"
        if self.decode_takes_image and "image" not in model.takes:
            raise UserError(f"{members.owner} asks for `image` in decode(), but the model takes none; remove it")
        parameters = ("latents", "size", "image") if self.decode_takes_image else ("latents", "size")
        self.decode: Callable[..., Decoded] = members.method("decode", *parameters)

        declared = getattr(model.instance, "prediction", None)
        if isinstance(declared, str) and declared in PREDICTION_TYPES and declared != self.prediction:
            raise UserError(f"the model has prediction={declared!r}; set it on the network that load() returns")
        declared = getattr(instance, "schedule", None)
        if isinstance(declared, str) and declared in TABLES and declared != model.schedule:
            raise UserError(f"{members.owner} has schedule={declared!r}; set it on the model's class")


def _third_parameter(method: Any) -> str | None:
    try:
        return next(iter(list(inspect.signature(method).parameters)[2:]), None)
    except (TypeError, ValueError):  # It is missing, or compiled.
        return None


def _names_inputs(takes: Any) -> bool:
    return takes is None or takes in INPUTS or (bool(takes) and list_of(INPUTS.__contains__)(takes))


def _names_levels(schedule: Any) -> bool:
    return not isinstance(schedule, str) or schedule in TABLES or "." in schedule


def _own_table(schedule: Any) -> Table:
    try:
        return checked_table(schedule() if callable(schedule) else schedule, "the model's `schedule`")
    except (ValueError, TypeError) as error:
        raise UserError(f"{error}; correct the model's `schedule`") from error


def check_image_size(side: int) -> None:
    if side % 8 or not 8 <= side <= MAX_IMAGE_SIZE:
        raise ValueError(f"model.image_size must be a multiple of 8, at most {MAX_IMAGE_SIZE}, not {side}")
