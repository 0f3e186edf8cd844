name: fp8-amp
