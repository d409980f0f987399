"""Tells which pipeline a single checkpoint file belongs to."""

import sys
from pathlib import Path

from diffusers.loaders.single_file_utils import fetch_diffusers_config, infer_diffusers_model_type

from noiseknob.errors import UserError
from noiseknob.models.pipelines.loading import read_weights


def family(checkpoint: Path) -> str:
    """The Hub repository that has its settings and tokenizers."""
    weights = read_weights("model.base", checkpoint)
    guessed = infer_diffusers_model_type(weights) == "v1"  # What diffusers answers for anything that it does not know.
    if guessed and not any(name.startswith("model.diffusion_model.input_blocks.") for name in weights):
        raise UserError(
            f"model.base={checkpoint} is no whole checkpoint of a pipeline that diffusers knows; if it is a LoRA, "
            "give it as model.lora, and otherwise name its pipeline in model.config"
        )
    return str(fetch_diffusers_config(weights)["pretrained_model_name_or_path"])


if __name__ == "__main__":
    try:
        print(family(Path(sys.argv[1])))
    except UserError as error:
        sys.exit(str(error))
