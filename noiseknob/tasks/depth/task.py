"""Depth: a model gives a map of numbers, known up to a scale and a shift."""

from noiseknob.tasks.base import Task

DEPTH = Task("depth (with ground truth), consistency or none")
