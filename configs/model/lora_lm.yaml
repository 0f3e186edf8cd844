_target_: prectrain.models.lora_language_model
name: HuggingFaceTB/SmolLM2-135M
