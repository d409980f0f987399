_target_: noiseknob.tasks.semantic.evaluator.Semantic
classes: null  # A count or a list of names. null takes the data set's.
