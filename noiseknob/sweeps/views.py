"""Tables, figures and the page are views of sweeps. Writing one never costs a file that cannot be made again."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from noiseknob.files import MARKER, as_bytes, digest_path, read_json, write, write_json
from noiseknob.sweeps.results import results_of
from noiseknob.sweeps.sweep import Sweep, new_id


class Views:
    """The folder's marker lists the views that noiseknob wrote, with their hashes, and the results that they show."""

    def __init__(self, folder: Path, sweeps: Sequence[Sweep]) -> None:
        self.folder = folder
        finished = [result for sweep in sweeps for result in results_of(sweep) if result.finished]
        self._shown = sorted(f"{result.sweep.id}/{result.point.name}" for result in finished)
        marker = read_json(folder / MARKER) if (folder / MARKER).exists() else {}
        inside = {name: content for name, content in marker.get("views", {}).items() if self._is_inside(name)}
        self._written: dict[str, str] = inside
        if (earlier := marker.get("shown", [])) != self._shown:
            outdated = set(earlier) < set(self._shown)  # The same results, and more: nothing is lost with them.
            for name in list(self._written):
                if outdated and self._is_ours(name):
                    (folder / name).unlink()
                self._set_aside(name)
            self._written = {}

    def write(self, name: str, content: bytes | str) -> None:
        path = self.folder / name
        if path.is_file() and not self._is_ours(name) and path.read_bytes() != as_bytes(content):
            self._set_aside(name)
        write(path, content)
        self._written[name] = digest_path(path)
        write_json(self.folder / MARKER, {"shown": self._shown, "views": self._written})

    def _is_inside(self, name: str) -> bool:
        return (self.folder / name).resolve().is_relative_to(self.folder.resolve())

    def _is_ours(self, name: str) -> bool:
        return (self.folder / name).is_file() and digest_path(self.folder / name) == self._written.get(name)

    @cached_property
    def _kept(self) -> Path:
        return self.folder / "replaced" / new_id()

    def _set_aside(self, name: str) -> None:
        if (self.folder / name).is_file():
            (self._kept / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).rename(self._kept / name)
