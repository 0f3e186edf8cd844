_target_: prectrain.data.augmented_images
backbone: ${oc.select:model.name,null}
