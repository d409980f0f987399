defaults:
  - xiqe
  - _self_

_target_: noiseknob.tasks.generation.vqascore.VQAScore
