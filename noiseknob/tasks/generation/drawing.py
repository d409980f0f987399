"""Generated pictures to look at."""

import numpy as np
from PIL import Image

from noiseknob.tasks.drawing import Drawing, Example, Panel


def _panels(example: Example) -> list[Panel]:
    image = Image.fromarray(example.output)
    image.thumbnail(example.shape[::-1], reducing_gap=1)
    return [Panel("prediction", "", np.asarray(image))]


DRAWING = Drawing(_panels, on_photo=False)
