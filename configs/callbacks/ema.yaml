defaults: [default, _self_]

ema:
  _target_: prectrain.callbacks.EMA
