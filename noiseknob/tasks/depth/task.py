"""Depth: a model gives a map of numbers, known up to a scale and a shift."""

from noiseknob.tasks.base import Task
from noiseknob.tasks.depth.drawing import DRAWING, overlay

DEPTH = Task("depth (with ground truth), consistency or none", drawing=DRAWING, overlay=overlay)
