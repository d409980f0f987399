"""Tab completion. argcomplete knows the commands and options; overrides are completed here."""

from argparse import Namespace
from typing import Any, Literal, get_args, get_origin

from noiseknob.config.groups import choices
from noiseknob.errors import UserError


def overrides(prefix: str, parsed_args: Namespace, **_: Any) -> list[str]:
    """Return the completions of a partly typed override: its key, or after `=` a choice, a value or a file."""
    from argcomplete.completers import FilesCompleter

    groups, (key, equals, value) = choices(parsed_args.config_dir), prefix.partition("=")
    if not equals:
        files = FilesCompleter()(prefix) if parsed_args.command == "predict" else []
        return [*(f"{name}=" for name in (*groups, *_config_keys(parsed_args))), *files]
    last = value.rpartition(",")[2]
    values = groups.get(key) or _config_keys(parsed_args).get(key) or FilesCompleter()(last)
    return [prefix.removesuffix(last) + option for option in values]


def _config_keys(arguments: Namespace) -> dict[str, list[str]]:
    """Return the keys of the choices typed so far, each with its values if it allows only a few."""
    from noiseknob.config.compose import first_config
    from noiseknob.plugins.build import annotations_of
    from noiseknob.run.placement import Runtime
    from noiseknob.run.planning import Logger
    from noiseknob.sampling.plan import Sampler
    from noiseknob.schedules.knobs import Schedule
    from noiseknob.schedules.solvers import AUTO, SOLVERS

    chosen = [word for word in arguments.overrides or () if "=" in word and "." not in word.partition("=")[0]]
    try:
        config = first_config(chosen, True, arguments.config_dir, "all", resolve=False)
    except UserError:
        return {}
    config["hydra.launcher"] = config.pop("hydra")["launcher"]
    keys: dict[str, list[str]] = {
        f"{section}.{key}": [] for section in config for key in config[section] if key != "_target_"
    }
    for section, schema in (("schedule", Schedule), ("sampler", Sampler), ("runtime", Runtime), ("logger", Logger)):
        keys |= {
            f"{section}.{key}": _allowed_values(annotation)
            for key, annotation in annotations_of(schema).items()
            if key != "knobs"
        }
    return keys | {"sampler.solver": [AUTO, *SOLVERS]}


def _allowed_values(annotation: Any) -> list[str]:
    """Return the values of the `Literal` and `bool` types within an annotation, as text."""
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    if annotation is bool:
        return ["true", "false"]
    return [value for part in get_args(annotation) for value in _allowed_values(part)]
