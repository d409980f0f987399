_target_: noiseknob.tasks.generation.xiqe_minigpt4.XIQEMiniGPT4
judge: minigpt4-13b
questions: ${noiseknob:home}/data/xiqe_questions.md
max_tokens: 300
temperature: 0.1
