_target_: torch.optim.Adam
lr: 1e-3
