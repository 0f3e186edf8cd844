name: bf16-amp
