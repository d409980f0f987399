_target_: noiseknob.models.mini.model.Mini
checkpoint: null
