_target_: prectrain.data.labelled_text
tokenizer: ${model.name}
