"""`noiseknob tune`."""

from argparse import Namespace

from noiseknob.cli.run import conclude
from noiseknob.config.compose import compose
from noiseknob.execution.runner import Runner
from noiseknob.execution.tuner import tune
from noiseknob.files import write_json


def main(arguments: Namespace) -> int:
    request = compose(arguments.overrides, True, arguments.config_dir)
    with Runner() as runner:
        sweep, search = tune(request, arguments.metric, runner)
    metric, lam = sweep.points[0].metrics[0], sweep.points[-1].setting("schedule.lam")
    write_json(sweep.folder / "tune.json", {"metric": metric.name, "lam": lam, "search": list(search.items())})
    print(f"Tried on the search half: lam {', '.join(map(str, search))}. Chosen: {lam}. On the other half:")
    return conclude(sweep)
