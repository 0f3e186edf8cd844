defaults: [default, _self_]

mlflow:
  _target_: prectrain.callbacks.MLflow
  every: 10
