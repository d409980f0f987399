defaults:
  - xiqe
  - _self_

_target_: noiseknob.evaluators.vqascore.VQAScore
