"""Tells whether a file is an LDMSeg checkpoint, without torch and without unpickling it."""

import pickletools
import zipfile
from pathlib import Path

from noiseknob.errors import UserError

HINT = "run `noiseknob download ldmseg`, or set model.checkpoint to the official ldmseg.pt"
PARTS = ("unet", "vae_semseg")
_MAX_INDEX_BYTES = 2**26


def check_checkpoint(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is missing; {HINT}")
    with path.open("rb") as file:
        head = file.read(512)
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise UserError(f"{path} is an HTML page, which Google Drive often sends in place of a file; {HINT}")
    try:
        with zipfile.ZipFile(path) as archive:
            index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(index) as file:
                words = {word for _, word, _ in pickletools.genops(file.read(_MAX_INDEX_BYTES)) if word in PARTS}
    except (zipfile.BadZipFile, StopIteration, ValueError) as error:
        cut_off = isinstance(error, zipfile.BadZipFile) and b"PK\x03\x04".startswith(head[:4])
        raise UserError(f"{path} is {'cut off' if cut_off else 'not a PyTorch checkpoint'}; {HINT}") from error
    if lacking := [part for part in PARTS if part not in words]:
        raise UserError(f"{path} is not an LDMSeg checkpoint: it has no `{lacking[0]}`; {HINT}")
