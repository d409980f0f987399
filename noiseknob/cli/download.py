"""`noiseknob download`: prints the licence of a data set or of weights, and downloads them."""

from argparse import Namespace

from noiseknob.datasets import downloads
from noiseknob.errors import UserError
from noiseknob.files import home
from noiseknob.hub import HubFiles
from noiseknob.models.dinoseg import model as dinoseg
from noiseknob.models.ldmseg import model as ldmseg
from noiseknob.models.ldmseg.checkpoint import check_checkpoint
from noiseknob.models.pipelines.model import CIFAR, MARIGOLD
from noiseknob.models.pipelines.source import PipelineFiles
from noiseknob.models.sd import model as sd
from noiseknob.tasks.generation.features import FEATURES
from noiseknob.tasks.generation.judges import minigpt4_files
from noiseknob.tasks.generation.judges.base import WEIGHTS

_COCO_LICENCE = "annotations CC BY 4.0 (COCO Consortium); each image under its Flickr owner's licence"
_LICENCES = {
    "coco": _COCO_LICENCE,
    "coco100": _COCO_LICENCE,
    "ade20k": "ADE20K's terms of use (https://ade20k.csail.mit.edu/terms)",
    "nyu": "none stated (NYU Depth v2 by Silberman et al., as Marigold's authors extracted it)",
    "cifar10": "none stated (Krizhevsky, University of Toronto)",
    "dinoseg": f"Apache-2.0 ({dinoseg.FEATURES.default}; the rest of model=dinoseg is part of noiseknob)",
    "ldmseg": "CC BY-NC 4.0, non-commercial (LDMSeg); CreativeML OpenRAIL-M (its image encoder)",
    "sd15": "CreativeML OpenRAIL-M",
    "diffusers": f"Apache-2.0 ({CIFAR}, the weights of model=cifar)",
    "marigold": "RAIL++-M",
    "features": f"see the model card at https://huggingface.co/{FEATURES.default}",
    "drawbench": "none stated (Saharia et al., Google Research)",
    "minigpt4": "non-commercial (Vicuna v0, under LLaMA's licence); MIT (BLIP-2); BSD 3-Clause (the projection); "
    "none stated (X-IQE's questions)",
    "judge": f"see the model card at https://huggingface.co/{WEIGHTS.default}",
}
_HUB: dict[str, HubFiles | PipelineFiles] = {
    "dinoseg": dinoseg.FEATURES,
    "ldmseg": ldmseg.BASE,
    "sd15": sd.BASE,
    "diffusers": PipelineFiles(CIFAR),
    "marigold": PipelineFiles(MARIGOLD),
    "judge": WEIGHTS,
    "features": FEATURES,
}


def main(arguments: Namespace) -> int:
    """Print the licence of what was asked for, and download it. Return the exit status."""
    what, data = arguments.what, home() / "data"
    if arguments.id and what not in (*_HUB, "minigpt4"):
        raise UserError(f"--id applies only to {', '.join(_HUB)} and minigpt4; leave it out")
    licence = f"see the model card of {arguments.id}" if arguments.id and what in _HUB else _LICENCES[what]
    print(f"Licence: {licence}", flush=True)
    files = {
        "coco": [(source, data / "coco") for source in downloads.COCO],
        "ade20k": [
            (downloads.ADE20K_IMAGES, data / "ade20k"),
            (downloads.ADE20K_INSTANCES, data / "ade20k/ADEChallengeData2016"),
        ],
        "nyu": [(downloads.NYU, data / "nyu")],
        "ldmseg": [(downloads.LDMSEG, home() / "weights")],
        "drawbench": [(downloads.DRAWBENCH, data)],
        "minigpt4": [(downloads.XIQE_QUESTIONS, data)],
    }
    for source, folder in files.get(what, []):
        downloads.fetch(source, folder, check_checkpoint if what == "ldmseg" else None)
        print(f"Ready: {folder / (source.members[0] if source.members else source.file)}")
    if fetch_dataset := {"coco100": downloads.fetch_coco100, "cifar10": downloads.fetch_cifar10}.get(what):
        print(f"Ready: {fetch_dataset(data / what)}")
    if what == "minigpt4":
        print(f"Ready: {minigpt4_files.download(arguments.id or minigpt4_files.DEFAULT).vicuna}")
    if hub := _HUB.get(what):
        print(f"Ready: {hub.fetch(arguments.id or hub.default)}")
    return 0
