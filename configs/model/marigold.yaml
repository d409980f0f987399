_target_: noiseknob.models.pipelines.model.Marigold
base: prs-eth/marigold-depth-v1-1
image_size: null
options: {}
