_target_: noiseknob.tasks.common.Consistency
mask_th: null  # null takes the model's value.
count_th: null
overlap_th: null
vote_th: 0.5
