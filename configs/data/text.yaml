_target_: prectrain.data.byte_text
