name: fp16-pure
