"""Brings a point that an earlier release wrote into `sweep.json` up to today's names and keys."""

from dataclasses import asdict
from typing import Any

from noiseknob.sampling.plan import Sampler
from noiseknob.schedules.knobs import Schedule
from noiseknob.tasks.thresholds import VOTE_TH

_MOVED = {
    "noiseknob.evaluators.base.NoEvaluator": "noiseknob.tasks.none.NoEvaluator",
    "noiseknob.evaluators.consistency.Consistency": "noiseknob.tasks.segmentation.consistency.Consistency",
    "noiseknob.evaluators.panoptic.PanopticQuality": "noiseknob.tasks.segmentation.panoptic.PanopticQuality",
    "noiseknob.evaluators.vqascore.VQAScore": "noiseknob.tasks.generation.vqascore.VQAScore",
    "noiseknob.evaluators.xiqe.XIQE": "noiseknob.tasks.generation.xiqe.XIQE",
}


def upgraded(point: dict[str, Any]) -> dict[str, Any]:
    config = point["config"]
    defaults = {"schedule": asdict(Schedule()), "sampler": asdict(Sampler())}
    for group, settings in defaults.items():
        config[group] = settings | config[group]
    evaluator = config["evaluator"]
    evaluator["_target_"] = _MOVED.get(evaluator["_target_"], evaluator["_target_"])
    if "count_th" in evaluator:
        evaluator.setdefault("vote_th", VOTE_TH)

    defaults["dataset"] = {"haze": 0, "limit": None, "root": None}
    defaults["evaluator"] = dict.fromkeys(("mask_th", "count_th", "overlap_th"))
    off_default = [
        f"{group}.{key}"
        for group, settings in defaults.items()
        for key, default in settings.items()
        if config[group].get(key, default) != default and key != "name"
    ]
    takes = "prompt" if point["gives"] == "picture" else "image"
    return {"takes": takes, "has_controls": point["is_baseline"], "off_default": off_default} | point
