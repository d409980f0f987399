"""`noiseknob dashboard`: creates the W&B workspace, or prints it as JSON."""

import os
from argparse import Namespace

from noiseknob.errors import UserError, one_line


def main(arguments: Namespace) -> int:
    """Save the workspace to W&B, or print it. Return the exit status."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    from noiseknob.reports.dashboard import check_evaluators, workspace

    check_evaluators(arguments.evaluator)
    project, entity = arguments.project or "noiseknob", arguments.entity or os.environ.get("WANDB_ENTITY")
    if arguments.dry_run or os.environ.get("WANDB_MODE") == "offline":
        view = workspace(entity or "", project, arguments.evaluator, arguments.key)._to_model()
        print(view.spec.model_dump_json(by_alias=True, exclude_none=True, indent=1))
        return 0
    try:
        entity = entity or wandb.Api().default_entity or ""
        print(workspace(entity, project, arguments.evaluator, arguments.key).save().url)
    except Exception as error:  # Login, network and API errors share no base class.
        raise UserError(
            f"W&B refused the dashboard ({one_line(error)[:200]}); run `wandb login`, and check --entity"
        ) from error
    return 0
