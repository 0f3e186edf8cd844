defaults: [default, _self_]

early_stopping:
  _target_: prectrain.callbacks.EarlyStopping
