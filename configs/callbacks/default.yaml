progress:
  _target_: prectrain.callbacks.Progress
tensorboard:
  _target_: prectrain.callbacks.TensorBoard
  folder: ${hydra:runtime.output_dir}/tensorboard
jsonl:
  _target_: prectrain.callbacks.JsonLines
  path: ${hydra:runtime.output_dir}/metrics.jsonl
  every: 10
checkpoint:
  _target_: prectrain.callbacks.Checkpoint
  folder: ${hydra:runtime.output_dir}/checkpoints
