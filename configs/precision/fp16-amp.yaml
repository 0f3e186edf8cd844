name: fp16-amp
