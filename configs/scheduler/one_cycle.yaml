_target_: torch.optim.lr_scheduler.OneCycleLR
max_lr: ${optimizer.lr}
