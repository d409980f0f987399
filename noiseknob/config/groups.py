"""The config groups and their choices, read without Hydra so that `--help` starts at once."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
PLUGINS = ("model", "dataset", "evaluator")  # The groups whose choices name a class.
CHOSEN = ("model", "schedule", "dataset", "evaluator")  # Those that each point chooses for itself.
WITH_CHOICES = (*CHOSEN, "logger", "experiment", "hydra/launcher")
_SUBMITIT = ("submitit_local", "submitit_slurm")


def choices(config_dir: Path | None = None) -> dict[str, list[str]]:
    folders = [CONFIGS, *([config_dir] if config_dir else [])]
    found = {
        group: sorted({path.stem for folder in folders for path in (folder / group).glob("[!.]*.yaml")})
        for group in WITH_CHOICES
    }
    found["hydra/launcher"] += _SUBMITIT
    return found
