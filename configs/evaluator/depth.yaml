_target_: noiseknob.tasks.depth.accuracy.DepthAccuracy
# evaluator.disparity=true says that the model gives inverse depth.
