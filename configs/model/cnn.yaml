_target_: prectrain.models.CNN
