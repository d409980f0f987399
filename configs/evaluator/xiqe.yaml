_target_: noiseknob.tasks.generation.xiqe.XIQE
judge: HuggingFaceM4/Idefics3-8B-Llama3
base_url: null  # With an OpenAI-compatible address here, images and prompts are sent to it.
api_key_env: OPENAI_API_KEY
max_tokens: 400
timeout: 120
retries: 5
concurrency: 4
