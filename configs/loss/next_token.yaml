_target_: prectrain.models.next_token_loss
