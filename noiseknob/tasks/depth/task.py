"""Depth: a model gives a map of numbers, known up to a scale and a shift."""

from noiseknob.tasks.base import Task
from noiseknob.tasks.depth.drawing import DRAWING, overlay
from noiseknob.tasks.depth.merge import merge

DEPTH = Task("depth (with ground truth), consistency, diversity or none", merge=merge, drawing=DRAWING, overlay=overlay)
