_target_: prectrain.data.mnist
