_target_: noiseknob.models.sd.model.StableDiffusion
base: stable-diffusion-v1-5/stable-diffusion-v1-5
guidance: 7.5
image_size: 512
safety_checker: true
