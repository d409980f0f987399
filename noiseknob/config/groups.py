"""The config groups and their choices, read without Hydra so that `--help` starts at once."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
PLUGIN_GROUPS = ("model", "dataset", "evaluator")  # The groups whose choices name a class.
POINT_GROUPS = ("model", "schedule", "dataset", "evaluator")  # The groups whose choice may differ between points.
CHOICE_GROUPS = (*POINT_GROUPS, "logger", "experiment", "hydra/launcher")  # All groups that take GROUP=NAME.
_SUBMITIT = ("submitit_local", "submitit_slurm")


def choices(config_dir: Path | None = None) -> dict[str, list[str]]:
    """Return the names of each group's choices: noiseknob's own, and those in `config_dir`."""
    folders = [CONFIGS, *([config_dir] if config_dir else [])]
    found = {
        group: sorted({path.stem for folder in folders for path in (folder / group).glob("[!.]*.yaml")})
        for group in CHOICE_GROUPS
    }
    found["hydra/launcher"] += _SUBMITIT
    return found
