"""The compiled path that CUDA takes, on a CPU."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from noiseknob.execution.engine import Engine
from noiseknob.models.base import Model
from noiseknob.models.ldmseg.model import LDMSeg
from noiseknob.models.sd.model import StableDiffusion
from noiseknob.models.unet import tune_layout
from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ldmseg", "sd15"])
def test_compiled_sampling_is_equal_and_compiles_once(name, reference, sd):
    folder = reference / "ldmseg/tiny"
    model = (
        LDMSeg(folder / "ldmseg.pt", str(folder), 64)
        if name == "ldmseg"
        else StableDiffusion(sd[1].partition("=")[2], image_size=16)
    )
    engine, rng = Engine(Model(model), "cpu", "float32", 2), np.random.default_rng(0)
    sources = list("abcde") if name == "sd15" else rng.integers(256, size=(5, 40, 50, 3), dtype=np.uint8)
    conditions = [engine.encode(source) for source in sources]

    def sweep(compile_):
        points = [(Schedule(), Sampler(4)), (Schedule(lam=1.3), Sampler(5, eta=0.5))]
        return np.concatenate(
            [x for point in points for x, _ in engine.sample(range(5), conditions, *point, 2, compile_)]
        )

    eager = sweep(False)
    tune_layout(engine.loaded.unet)
    torch.compiler.reset()
    counters.clear()
    compiled = sweep(True)
    assert np.abs(compiled - eager).max() <= 1e-4 * np.abs(eager).max()
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
