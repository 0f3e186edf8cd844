import pytest
import torch
from pretrained import save_tiny_bert, save_tiny_llama

from prectrain.models import image_classifier, lora_language_model, text_classifier


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_captured_language_model_keeps_causal_attention(tmp_path, monkeypatch, checkpointing):
    save_tiny_llama(tmp_path)
    model = lora_language_model(tmp_path, dropout=0, gradient_checkpointing=checkpointing)
    masks, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, value, attn_mask=None, **options):
        masks.append((attn_mask, options["is_causal"]))
        return attend(query, key, value, attn_mask, **options)

    def step():
        output = model(input_ids=ids, labels=ids)
        return dict(output), torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad])

    ids = torch.randint(100, (2, 8))
    eager = step()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    torch.testing.assert_close(step(), eager, rtol=0, atol=0)
    assert set(masks) == {(None, True)}


@pytest.mark.parametrize("save", [save_tiny_bert, save_tiny_llama])
def test_a_saved_regressor_is_a_stock_model_that_returns_the_targets_unit(tmp_path, save):
    from transformers import AutoModelForSequenceClassification

    save(tmp_path / "base")
    targets = ["price", "year"], "regression", [[5e5, 1e5], [2000, 10]]
    model = text_classifier(tmp_path / "base", *targets).eval()
    ids = torch.randint(1, 100, (3, 8))
    values = model(ids).logits
    assert model(ids, labels=values).loss.item() == pytest.approx(0, abs=1e-6)
    model.save_pretrained(tmp_path / "saved")
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(stock(ids).logits, values, rtol=1e-4, atol=0)
    assert torch.equal(model(ids).logits, values)
    tuned_again = text_classifier(tmp_path / "saved", *targets).eval()
    torch.testing.assert_close(tuned_again(ids).logits, values, rtol=1e-4, atol=0)


def test_a_trained_head_is_kept(tmp_path):
    save_tiny_bert(tmp_path / "base")
    first = text_classifier(tmp_path / "base", ["a", "b"])
    assert first.classifier.weight.std() > 5 * first.config.initializer_range
    first.save_pretrained(tmp_path / "trained")
    torch.testing.assert_close(text_classifier(tmp_path / "trained", ["a", "b"]).state_dict(), first.state_dict())


def test_other_arguments_reach_the_libraries(tmp_path):
    save_tiny_llama(tmp_path)
    assert lora_language_model(tmp_path, attention_dropout=0.25).config.attention_dropout == 0.25
    assert text_classifier(tmp_path, ["a", "b"], attention_dropout=0.25).config.attention_dropout == 0.25
    assert (
        image_classifier("test_vit", 2, pretrained=False, drop_path_rate=0.25).blocks[-1].drop_path1.drop_prob == 0.25
    )
