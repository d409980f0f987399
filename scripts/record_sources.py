"""Records the hashes of noiseknob's source files as released, so that an upgrade samples nothing again.

python -m scripts.record_sources                           # The edits change no result.
python -m scripts.record_sources --changed sampling.plan   # This module's results must be made again.
"""

import argparse
import json
import tomllib
from collections.abc import Collection

from noiseknob.plugins.source import FIRST_VERSION, PACKAGE, VERSIONS, computes_results, parse_file


def source_versions(changed: Collection[str] = ()) -> dict[str, list[str]]:
    """Return each module's code hash, and the release that last changed its results."""
    recorded = json.loads(VERSIONS.read_text())
    release = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]["version"]
    versions = {}
    for path in sorted(PACKAGE.rglob("[!._]*.py")):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        if computes_results(module):
            code = parse_file(module, path).code
            version = f"{release}+{code[:8]}" if module in changed else recorded.get(module, ["", FIRST_VERSION])[1]
            versions[module] = [code, version]
    return versions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--changed", nargs="+", default=[], metavar="MODULE", help="modules whose results changed")
    changed = [f"noiseknob.{name}" for name in parser.parse_args().changed]
    versions = source_versions(changed)
    if unknown := set(changed) - versions.keys():
        parser.error(f"{min(unknown)} is not a module that computes results")
    lines = ",\n".join(f" {json.dumps(module)}: {json.dumps(entry)}" for module, entry in versions.items())
    VERSIONS.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
