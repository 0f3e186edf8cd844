_target_: prectrain.data.token_text
tokenizer: ${model.name}
