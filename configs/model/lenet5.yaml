_target_: prectrain.models.LeNet5
