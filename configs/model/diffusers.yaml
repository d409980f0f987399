_target_: noiseknob.models.pipelines.model.Diffusers
base: ???
config: null
lora: null
guidance: null
image_size: null
options: {}
