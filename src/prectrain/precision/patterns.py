from prectrain.precision.policy import matches as matches
