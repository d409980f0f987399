mode: offline
project: noiseknob
entity: null
