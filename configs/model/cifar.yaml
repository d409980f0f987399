_target_: noiseknob.models.pipelines.model.Diffusers
base: google/ddpm-cifar10-32
config: null
lora: null
guidance: null
image_size: null
options: {}
