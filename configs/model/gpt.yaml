_target_: prectrain.models.GPT
width: 128
depth: 2
heads: 4
context: 64
