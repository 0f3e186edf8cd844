_target_: torch.optim.lr_scheduler.CosineAnnealingLR
