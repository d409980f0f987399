"""Checks that a file is an LDMSeg checkpoint, without importing torch or unpickling the file."""

import pickletools
import zipfile
from pathlib import Path

from noiseknob.errors import UserError

HINT = "run `noiseknob download ldmseg`, or set model.checkpoint to the official ldmseg.pt"
_REQUIRED_KEYS = ("unet", "vae_semseg")
_MAX_PICKLE_BYTES = 2**26


def check_checkpoint(path: Path) -> None:
    """Raise UserError unless `path` is a PyTorch archive whose pickle names LDMSeg's UNet and label decoder."""
    if not path.is_file():
        raise UserError(f"{path} is missing; {HINT}")
    with path.open("rb") as file:
        head = file.read(512)
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise UserError(f"{path} is an HTML page, which Google Drive often sends in place of a file; {HINT}")
    try:
        with zipfile.ZipFile(path) as archive:
            pickle_name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(pickle_name) as file:
                opcodes = pickletools.genops(file.read(_MAX_PICKLE_BYTES))
                keys = {argument for _, argument, _ in opcodes if argument in _REQUIRED_KEYS}
    except (zipfile.BadZipFile, StopIteration, ValueError) as error:
        cut_off = isinstance(error, zipfile.BadZipFile) and b"PK\x03\x04".startswith(head[:4])
        raise UserError(f"{path} is {'cut off' if cut_off else 'not a PyTorch checkpoint'}; {HINT}") from error
    if missing := [key for key in _REQUIRED_KEYS if key not in keys]:
        raise UserError(f"{path} is not an LDMSeg checkpoint: it has no `{missing[0]}`; {HINT}")
