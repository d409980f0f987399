_target_: noiseknob.tasks.depth.accuracy.DepthAccuracy
