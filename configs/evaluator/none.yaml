_target_: noiseknob.tasks.evaluator.NoEvaluator
