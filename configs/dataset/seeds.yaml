_target_: noiseknob.datasets.seeds.Seeds
limit: 512
