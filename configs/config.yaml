# What every recipe starts from. A recipe beats this file, and the command line beats the recipe.
# The keys under precision, and their defaults, are PrecisionPolicy's.
defaults:
  - _self_
  - precision: fp32
  - model: none
  - data: none
  - loss: none
  - optimizer: adam
  - scheduler: none
  - trainer: default
  - callbacks: default
  - recipe: null

task: train       # train, evaluate, predict, generate, export, diagnose, tune, profile or doctor
device: auto      # cuda, then mps, then cpu
seed: 0
epochs: null
max_steps: null
val_every: null   # in steps; by default after each epoch
resume: null      # a run folder, a checkpoint, or auto
checkpoint: null  # another name for resume

sweep:
  metric: null    # what a sweeper optimises and the report ranks by, such as val/accuracy
  mode: auto      # min or max, where neither the metric nor its name says
predict:
  keep: outputs   # or decisions: only the class or token that each output picks
generate:         # any other key goes to transformers' generate
  prompt: null
  path: null      # a file of prompts
  max_new_tokens: 128
export:
  format: auto    # or one or a list of safetensors, pt2, onnx, pretrained, adapter, merged
diagnose:
  limit: 8        # batches to replay
tune:
  goal: speed     # or memory
  budget: 0.1     # the largest relative error of the gradient
  limit: 4
profile:
  steps: 5
doctor:
  only: null      # or a list of checks

hydra:
  job:
    name: prectrain
  job_logging:
    formatters:
      bare:
        format: "%(message)s"
    handlers:
      console:
        formatter: bare
        stream: ext://sys.stderr
    loggers:  # or every request to a model hub, and every node of an ONNX graph, is a line
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
      onnxscript: {level: WARNING}
      onnx_ir: {level: WARNING}
  callbacks:
    sweep_folder:
      _target_: prectrain.cli.main.SweepFolder
