name: bf16-pure
