_target_: torchvision.models.resnet18
