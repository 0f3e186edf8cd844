_target_: prectrain.models.text_classifier
name: distilbert/distilbert-base-uncased
classes: auto
problem: auto
target_scale: auto
