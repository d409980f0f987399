_target_: noiseknob.evaluators.panoptic.PanopticQuality
mask_th: null  # null takes the model's value.
count_th: null
overlap_th: null
backend: builtin
