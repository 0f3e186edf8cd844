_target_: prectrain.data.mnist_sample
