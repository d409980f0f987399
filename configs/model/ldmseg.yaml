_target_: noiseknob.models.ldmseg.model.LDMSeg
checkpoint: ${noiseknob:home}/weights/ldmseg.pt
base: CompVis/stable-diffusion-v1-4
image_size: 512
