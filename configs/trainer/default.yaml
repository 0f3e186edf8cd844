_target_: prectrain.Trainer
