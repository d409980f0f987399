_target_: noiseknob.tasks.generation.distribution.Distribution
reference: null  # A folder of real images. Without one, the only metric is vendi.
white: null
features: facebook/dinov2-large
k: 5
