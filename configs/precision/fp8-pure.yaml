name: fp8-pure
