_target_: torch.nn.BCEWithLogitsLoss
