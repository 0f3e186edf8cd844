_target_: prectrain.models.image_classifier
name: resnet18.a1_in1k
num_classes: auto
