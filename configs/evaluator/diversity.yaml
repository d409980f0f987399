_target_: noiseknob.tasks.common.Diversity
samples: 4
features: facebook/dinov2-large  # Used only for generated images.
mask_th: null  # null takes the model's value.
count_th: null
overlap_th: null
vote_th: 0.5
