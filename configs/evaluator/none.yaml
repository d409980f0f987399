_target_: noiseknob.evaluators.base.NoEvaluator
