_target_: prectrain.data.fashion_mnist
