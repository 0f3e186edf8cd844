_target_: prectrain.data.image_folder
