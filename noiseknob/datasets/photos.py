"""Images on disk, with or without labels: the part that all data sets of image files share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from noiseknob.datasets.base import Labels, Panoptic, Picture
from noiseknob.datasets.images import ImageHeader, image_header
from noiseknob.datasets.inputs import InputReader
from noiseknob.datasets.listing import evenly_spaced
from noiseknob.errors import UserError
from noiseknob.files import digest, digest_path

_KEY_FORMAT = 1  # Part of every released key.
Exif = Literal["auto", "apply", "ignore"]
_EXIF_CHECKS_AT_START = 2000  # The EXIF tags of the other images are read when those are used.


def _label_size(truth: Any) -> tuple[int, int]:
    """Return the (width, height) of an item's ground truth."""
    rows, cols = (truth.ids if isinstance(truth, Panoptic) else truth).shape
    return cols, rows


class ImageDataset:
    """A data set of image files.

    Args:
        files: The image files, by item id.
        labels: The ground truth, if there is any.
        hint: What the error message suggests when a file is missing.
        exif: Whether EXIF orientations are applied. `"auto"` applies them to unlabelled images, and otherwise decides
            from the size of the labels.

    Attributes:
        groups_subfolders: Whether the images of one subfolder are a group, such as the frames of a video.
        follows_exif: Whether the labels are of a form that is always drawn on the upright image.
        class_names: The name of each class, if the labels are class maps and name them.
        missing_truth: Where labels were looked for, and how to name them, if there are none.
    """

    kind = "panoptic"  # The kind of ground truth that its labels give.

    def __init__(
        self, files: Mapping[str, Path], labels: Labels | None, hint: str = "restore it", exif: Exif = "auto"
    ) -> None:
        self.files, self.labels, self.hint, self.exif = files, labels, hint, exif
        self.provides = frozenset({"image", self.kind} if labels else {"image"})
        self.image_ids: Mapping[str, Any] = {}
        self.notes: list[str] = []
        self.groups_subfolders = self.follows_exif = False
        self.class_names: Sequence[str] | None = None
        self.missing_truth: str | None = None
        self.with_white(None)

    def with_white(self, white: float | None) -> Self:
        """Set the value of `dataset.white`, and return the data set."""
        self._reader = InputReader(self.files.values(), white, "dataset.white")
        return self

    def with_classes(self, names: Sequence[str] | None) -> Self:
        """Declare that the labels are class maps, with these names if they are known, and return the data set."""
        self.provides, self.class_names = frozenset({"image", "classes"}), names
        return self

    def ids(self) -> list[str]:
        return list(self.files)

    def fingerprint(self) -> None:
        """Return nothing, because `input_key` and `truth_key` cover all arguments."""

    def check(self, ids: Sequence[str]) -> None:
        """Raise UserError if a file of these items is missing, or if `exif` or `white` must be set."""
        for id_ in ids:
            for path in (self.files[id_], *(self.labels.files(id_) if self.labels else ())):
                if not path.is_file():
                    raise UserError(f"{path} is missing; {self.hint}")
        self._reader.check()
        if self.labels and self.exif == "auto" and not self.follows_exif:
            for id_, _ in self._rotated_images(evenly_spaced(sorted(self.files), _EXIF_CHECKS_AT_START)):
                self._applies_exif(id_)

    def _rotated_images(self, ids: Sequence[str]) -> Iterator[tuple[str, ImageHeader]]:
        """Yield the id and header of each image that its EXIF tag rotates or mirrors.

        A damaged image is skipped here, and reported when it is used.
        """
        for id_ in ids:
            with suppress(UserError):
                if (header := image_header(self.files[id_])).is_rotated:
                    yield id_, header

    @cached_property
    def _labels_are_upright(self) -> bool:
        """Whether the labels were drawn on the upright images, and not on the stored pixels.

        The first rotated image whose labels fit only one of its two sizes decides for all. If there is none, it raises
        UserError.
        """
        assert self.labels
        undecided = []
        for id_, header in self._rotated_images(sorted(self.files)):
            sizes = header.size, header.upright_size
            undecided.append(self.files[id_])
            with suppress(UserError):
                if header.size != header.upright_size and (size := _label_size(self.labels.read(id_))) in sizes:
                    upright = size == header.upright_size
                    action, setting = ("rotated upright", "apply") if upright else ("not rotated", "ignore")
                    self.notes.append(
                        f"Images are {action} by their EXIF tags, since the labels of {id_} fit only that way "
                        f"(dataset.exif={setting})."
                    )
                    return upright
        raise UserError(
            f"{undecided[0]} has an EXIF rotation, and the size of its labels does not show on which view they were "
            "drawn; set dataset.exif=apply for the upright image, or dataset.exif=ignore for the stored pixels"
        )

    def _applies_exif(self, id_: str) -> bool:
        """Return whether an image's EXIF orientation is applied when it is read.

        With `exif="auto"` it is applied to unlabelled images, and to labelled ones if their labels are upright. For a
        labelled image without a rotation it is False, so that `dataset.exif` does not change that image's key.
        """
        if self.exif == "ignore":
            return False
        if self.labels is None or self.follows_exif:
            return True
        return image_header(self.files[id_]).is_rotated and (self.exif == "apply" or self._labels_are_upright)

    def describe(self, id_: str) -> dict[str, Any]:
        """Return the item's `image_id` in a COCO JSON, and its subfolder as its `group`, where those apply."""
        columns = {"image_id": self.image_ids[id_]} if self.image_ids else {}
        return columns | {"group": id_.rpartition("/")[0] or id_} if self.groups_subfolders else columns

    def input(self, id_: str) -> Picture:
        return self._reader.read(self.files[id_], self._applies_exif(id_))

    def input_key(self, id_: str) -> str:
        path = self.files[id_]
        content = digest_path(path)
        return digest([_KEY_FORMAT, content, self._applies_exif(id_), *self._reader.key_parts(path, content)])

    def truth_source(self, id_: str) -> object:
        assert self.labels
        return next(iter(self.labels.files(id_)), id_)

    def truth(self, id_: str) -> Any:
        """Return an item's ground truth. Raise UserError if its size is not that of the image."""
        assert self.labels
        truth, path = self.labels.read(id_), self.files[id_]
        header, upright = image_header(path), self._applies_exif(id_)
        size, label_size = header.upright_size if upright else header.size, _label_size(truth)
        if size != label_size:
            source, hint = next(iter(self.labels.files(id_)), "the annotation"), "save both at one size"
            if label_size in (header.size, header.upright_size):
                other = "ignore" if upright else "apply"
                hint = f"it fits under dataset.exif={other}: set that, or draw all labels in the same orientation"
            raise UserError(
                f"{source} is {label_size[0]}×{label_size[1]} but its image {path} is {size[0]}×{size[1]}; {hint}"
            )
        return truth

    def truth_key(self, id_: str) -> str:
        assert self.labels
        files = [digest_path(path) for path in self.labels.files(id_)]
        return digest([_KEY_FORMAT, type(self.labels).__name__, files, self.labels.record(id_)])
