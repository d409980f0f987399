_target_: noiseknob.models.saved.Saved
root: ???
gives: segments
