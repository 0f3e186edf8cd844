_target_: prectrain.optim.warm_up
steps: 0.05  # a number of steps, or below 1 a share of the run
then: cosine  # or linear, or constant
