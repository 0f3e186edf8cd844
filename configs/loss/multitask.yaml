_target_: prectrain.models.MultitaskLoss
