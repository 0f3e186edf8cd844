progress: null
tensorboard: null
jsonl: null
checkpoint: null
