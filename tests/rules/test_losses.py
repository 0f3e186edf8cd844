"""Every stock loss x target dtype x policy, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import COMPUTE, POLICIES, Net, classes, mlp, relative_error, trainer_for

from prectrain import PrectrainError, Trainer
from prectrain.rules.losses import PARAMETERS

N, C = 8, 4
generator = torch.Generator().manual_seed(0)
LABELS = torch.randint(C, (N,), generator=generator)
FLAGS = torch.randint(2, (N, C), generator=generator)
COUNTS = torch.randint(200, (N, C), generator=generator)
SIGNS, WEIGHT = FLAGS * 2 - 1, torch.tensor([1.0, 2.0, 0.5, 3.0], dtype=torch.float64)
WHOLE = [torch.int64, torch.int32, torch.int16, torch.float32, torch.float64, torch.float16]
UNSIGNED, BINARY = [*WHOLE, torch.uint8], [*WHOLE, torch.uint8, torch.bool]
FLOATS = [torch.float32, torch.float64]

# name: (loss of scores and target, the target as the stock loss wants it, dtypes that it may arrive in)
LOSSES = {
    "cross_entropy": (lambda s, t: F.cross_entropy(s, t, WEIGHT, label_smoothing=0.1), LABELS, UNSIGNED),
    "cross_entropy one-hot": (F.cross_entropy, F.one_hot(LABELS, C).double(), BINARY),
    "cross_entropy soft": (nn.CrossEntropyLoss(), COUNTS.double().div(99).softmax(1), FLOATS),
    "nll_loss": (lambda s, t: F.nll_loss(s, target=t, weight=WEIGHT), LABELS, UNSIGNED),
    "multi_margin_loss": (nn.MultiMarginLoss(), LABELS, UNSIGNED),
    "multilabel_margin_loss": (nn.MultiLabelMarginLoss(), torch.tensor([[2, 0, -1, 1]] * N), WHOLE),
    "ctc_loss": (lambda s, t: F.ctc_loss(s[:, None], t, [N], [2]), torch.tensor([[1, 3]]), UNSIGNED),
    "binary_cross_entropy": (lambda s, t: F.binary_cross_entropy(s.sigmoid(), t, WEIGHT), FLAGS.double(), BINARY),
    "binary_cross_entropy_with_logits": (
        lambda s, t: F.binary_cross_entropy_with_logits(s, t, pos_weight=WEIGHT),
        FLAGS.double(),
        BINARY,
    ),
    "multilabel_soft_margin_loss": (nn.MultiLabelSoftMarginLoss(), FLAGS.double(), BINARY),
    "mse_loss": (nn.MSELoss(), COUNTS.double(), UNSIGNED),
    "mse_loss beyond half": (nn.MSELoss(), COUNTS.double() + 70001, [torch.int64, *FLOATS]),
    "l1_loss": (nn.L1Loss(), FLAGS.double(), BINARY),
    "smooth_l1_loss": (nn.SmoothL1Loss(), FLAGS.double(), BINARY),
    "huber_loss": (nn.HuberLoss(), FLAGS.double(), BINARY),
    "kl_div": (nn.KLDivLoss(reduction="batchmean"), F.one_hot(LABELS, C).double(), BINARY),
    "poisson_nll_loss": (nn.PoissonNLLLoss(), COUNTS.double(), UNSIGNED),
    "gaussian_nll_loss": (lambda s, t: F.gaussian_nll_loss(s, t, WEIGHT.expand(N, C)), FLAGS.double(), BINARY),
    "soft_margin_loss": (nn.SoftMarginLoss(), SIGNS.double(), WHOLE),
    "hinge_embedding_loss": (nn.HingeEmbeddingLoss(), SIGNS.double(), WHOLE),
    "margin_ranking_loss": (lambda s, t: F.margin_ranking_loss(s[:, 0], s[:, 1], t), SIGNS[:, 0].double(), WHOLE),
    "cosine_embedding_loss": (lambda s, t: F.cosine_embedding_loss(s[:, :2], s[:, 2:], t), SIGNS[:, 0].double(), WHOLE),
    "triplet_margin_loss": (lambda s, t: F.triplet_margin_loss(s, t, 1 - t.long()), FLAGS.double(), BINARY),
    "triplet_margin_with_distance_loss": (
        lambda s, t: F.triplet_margin_with_distance_loss(s, t, 1 - t.long()),
        FLAGS.double(),
        BINARY,
    ),
    "linear_cross_entropy": (lambda s, t: F.linear_cross_entropy(s, WEIGHT.diag(), t), LABELS, UNSIGNED),
}


def test_no_stock_loss_is_left_out():
    stock = {name for name in dir(F) if name.endswith(("_loss", "entropy", "_logits", "kl_div")) and name[0] != "_"}
    assert stock == set(PARAMETERS) and stock <= set(LOSSES)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", [name for name in LOSSES if hasattr(F, name.split()[0])])
def test_value_and_gradient(name, policy):
    loss, target, dtypes = LOSSES[name]
    trainer = Trainer(nn.Identity(), precision=policy, device="cpu")
    scores = torch.randn(N, C).to(COMPUTE[policy])
    exact = scores.double().requires_grad_()
    expected = loss(exact, target)
    expected.backward()
    for dtype in dtypes:
        leaf = scores.clone().requires_grad_()
        with trainer.autocast():  # half-precision scores, as in a loss buried in the user's own code
            value = loss(leaf, target.to(dtype))
            value.backward()
        assert value.dtype == torch.float32
        assert value.item() == pytest.approx(expected.item(), rel=1e-5), dtype
        assert relative_error(leaf.grad, exact.grad) < max(torch.finfo(leaf.dtype).eps, 1e-5), dtype


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits])
@pytest.mark.parametrize(("scores", "target"), [((N, 1), (N,)), ((N,), (N, 1)), ((N, 1, 2, 2), (N, 2, 2))])
def test_a_column_against_a_vector_pairs_rows(loss, scores, target):
    scores, target = torch.randn(scores), torch.rand(target)
    with Trainer(nn.Identity(), device="cpu").autocast():
        value = loss(scores, target)
    assert value == loss(scores.flatten(), target.flatten())


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_broadcast_that_is_meant_is_left_alone():
    scores, target = torch.randn(N, 1), torch.randn(1, N)
    trainer = Trainer(nn.Identity(), device="cpu")
    with trainer.autocast():
        value = F.mse_loss(scores, target)
    assert value == F.mse_loss(scores, target) and not trainer.repairs


def test_one_hot_and_column_labels():
    scores = torch.randn(N, C)
    with Trainer(nn.Identity(), device="cpu").autocast():
        values = F.nll_loss(scores, F.one_hot(LABELS, C)), F.nll_loss(scores, LABELS[:, None].float())
    assert values == (F.nll_loss(scores, LABELS),) * 2


@pytest.mark.parametrize("policy", ["bf16-pure", "fp16-amp"])
def test_bce_keeps_its_gradient_where_a_half_sigmoid_reaches_one(policy):
    model = Net(lambda m, x: m.layer(x).sigmoid().squeeze(1), layer=nn.Linear(1, 1))
    nn.init.constant_(model.layer.bias, 11.0)
    trainer = trainer_for(model, policy, nn.BCELoss(), lambda p: torch.optim.SGD(p, lr=0.5))
    trainer.fit([(torch.zeros(4, 1), torch.zeros(4))], epochs=8)
    assert model.layer.bias.item() < 8


@pytest.mark.parametrize(
    ("loss", "relabel", "message"),
    [
        (nn.CrossEntropyLoss(), lambda y: y + 0.37, r"fractions \(\d\.37.*\n.*pass shape \(16, 3\)"),
        (nn.CrossEntropyLoss(), lambda y: y + 1, r"labels out of the range 0 to 2 \(3"),
        (nn.NLLLoss(), lambda y: y.float() - 1, r"labels out of the range 0 to 2 \(-1"),
        (nn.BCEWithLogitsLoss(), lambda y: F.one_hot(y).byte() * 255, r"other than 0 and 1 \(255"),
        (nn.BCEWithLogitsLoss(), lambda y: F.one_hot(y) * 255.0, r"out of the range 0 to 1 \(255"),
        (nn.BCELoss(), lambda y: F.one_hot(y).float(), "BCEWithLogitsLoss"),
    ],
)
def test_labels_without_a_meaning_are_explained(loss, relabel, message):
    with pytest.raises(PrectrainError, match=message) as raised:
        trainer_for(mlp(), loss=loss).fit([(x, relabel(y)) for x, y in classes()])
    assert "test_losses.py:" in str(raised.value)
