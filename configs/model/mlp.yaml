_target_: prectrain.models.MLP
