import json

import numpy as np
import pytest
import torch
from PIL import Image

from prectrain.base.errors import PrectrainError
from prectrain.data import augmented_images, image_folder, images

COLOURS = {"cat": (255, 0, 0), "dog": (0, 0, 255)}


def write_classes(root, count, names=COLOURS):
    for name in names:
        (root / name).mkdir(parents=True)
        for index in range(count):
            red, _, blue = COLOURS[name]
            Image.new("RGB", (20 + index, 12), (red, 20 * index, blue)).save(root / name / f"{index}.PNG")


def whole(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


@pytest.mark.parametrize("budget", [0, images.IN_MEMORY_BYTES])
def test_a_share_of_each_class_is_held_out(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(images, "IN_MEMORY_BYTES", budget)
    write_classes(tmp_path, 10)
    (tmp_path / "cat" / "._0.png").write_bytes(b"a resource fork")
    (tmp_path / "cat" / "notes.txt").write_text("no image")
    data = image_folder(tmp_path, batch_size=3, size=8)
    (train, train_labels), (val, val_labels) = whole(data["train"]), whole(data["val"])
    assert (train_labels.bincount().tolist(), val_labels.tolist()) == ([8, 8], [0, 0, 1, 1])
    assert train.shape == (16, 3, 8, 8)
    assert torch.equal(train[:, 0, 0, 0], 1 - 2.0 * train_labels)  # cats are red
    assert len(torch.cat([train, val]).unique(dim=0)) == 20


def test_a_val_folder_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    write_classes(tmp_path / "train", 2)
    write_classes(tmp_path / "val", 3, ["dog"])
    pixels, labels = whole(image_folder(tmp_path, channels=1)["val"])
    assert (pixels.shape, labels.tolist()) == ((3, 1, 32, 32), [1, 1, 1])


def test_16_bit_grey_keeps_its_shade(tmp_path):
    (tmp_path / "scan").mkdir()
    Image.new("I;16", (4, 4), 16384).save(tmp_path / "scan" / "0.png")
    assert whole(image_folder(tmp_path)["train"])[0].mean() == pytest.approx(-0.5, abs=0.01)


def test_bad_folders_and_files_are_named(tmp_path):
    with pytest.raises(PrectrainError, match=r"no folder .*absent"):
        image_folder(tmp_path / "absent")
    with pytest.raises(PrectrainError, match="no folders of images"):
        image_folder(tmp_path)
    write_classes(tmp_path, 2)
    (tmp_path / "dog" / "torn.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(PrectrainError, match=r"torn\.jpg is no readable image"):
        image_folder(tmp_path)


def put(root, *names, pixels=None):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (Image.new("RGB", (4, 4)) if pixels is None else Image.fromarray(pixels)).save(root / name)


@pytest.mark.parametrize(
    ("train", "val"),
    [("Train", "Val"), ("training", "validation"), ("seg_train", "seg_test"), ("TRAIN2017", "validSet")],
)
def test_splits_as_people_name_them(tmp_path, caplog, train, val):
    write_classes(tmp_path / train, 3)
    write_classes(tmp_path / val, 1)
    put(tmp_path, "pred/1.png", "pred/2.png", "cover.png")
    data = image_folder(tmp_path)
    assert (data["train"].classes, data["train"].count, data["val"].count) == (["cat", "dog"], 6, 2)
    assert "skipped 3 images" in caplog.text and "pred/: 2, loose: 1" in caplog.text


def test_a_class_named_train_and_a_test_folder_without_labels(tmp_path):
    put(tmp_path, "a/car/1.png", "a/train/1.png", "a/train/.ipynb_checkpoints/1.png", "a/toy train/old/1.png")
    assert image_folder(tmp_path / "a")["train"].classes == ["car", "toy train", "train"]
    write_classes(tmp_path / "b" / "train", 5)
    put(tmp_path, "b/test/1.png")
    assert whole(image_folder(tmp_path / "b")["val"])[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ("train/cat.1.png test/1.png", "look like splits"),
        ("val/cat/1.png test/cat/1.png", "look like splits"),
        ("unzipped/cat/1.png unzipped/dog/1.png", "Did you mean data.root=.*unzipped"),
        ("cat/train/1.png cat/val/1.png dog/train/1.png dog/val/1.png", "inside its classes"),
        ("car/1.png train/1.png train/steam/1.png", "split, or a class"),
        ("train_a/cat/1.png train_b/cat/1.png", "the one to train on"),
    ],
)
def test_a_layout_that_would_be_misread_is_refused(tmp_path, files, said):
    put(tmp_path, *files.split())
    with pytest.raises(PrectrainError, match=said):
        image_folder(tmp_path)


def test_every_suffix_that_pillow_opens_and_a_count_of_the_rest(tmp_path, caplog):
    put(tmp_path / "root", "a/1.jfif", "a/2.tga", "a/3.jp2", "a/4.pcx", "a/5.JPE")
    put(tmp_path, "elsewhere/6.png")
    (tmp_path / "root" / "a" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root" / "a" / "up").symlink_to(tmp_path / "root")
    for name in ("1.heic", "2.heic", "weights.h5", "Thumbs.db"):
        (tmp_path / "root" / "a" / name).write_bytes(b"other")
    assert image_folder(tmp_path / "root", val_fraction=0)["train"].count == 6
    assert "skipped 3 files" in caplog.text and ".heic: 2" in caplog.text


def shades(root, **options):
    """The first row of each image, in file order, from 0 to 255."""
    batches = image_folder(root, size=2, channels=1, val_fraction=0, **options)["train"]
    return ((batches.fetch(torch.arange(batches.count))[0][:, 0, 0] + 1) * 127.5).round().tolist()


def test_transparency_shows_the_ink(tmp_path):
    alpha = np.array([[255, 0]] * 2, np.uint8)
    put(tmp_path, "a/black.png", pixels=np.dstack([alpha * 0] * 3 + [alpha]))
    put(tmp_path, "a/half.png", pixels=np.dstack([alpha * 0, alpha // 5]))
    put(tmp_path, "a/white.png", pixels=np.dstack([alpha * 0 + 255] * 3 + [alpha]))
    palette = Image.fromarray(alpha // 255, "P")
    palette.putpalette([0, 0, 0, 60, 60, 60])
    palette.save(tmp_path / "a" / "palette.gif", transparency=0)
    assert shades(tmp_path) == [[0, 255], [204, 255], [60, 255], [255, 0]]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("f4", 0, 1), ("f4", 0, 255), ("f4", -3, 2), ("i4", 0, 255), ("i4", -1000, 3000), ("u2", 0, 4095)],
)
def test_deep_images_share_one_scale(tmp_path, dtype, black, white):
    for name, share in (("bright", 1), ("dim", 0.2)):
        pixels = np.array([[black, black + share * (white - black)]] * 2)
        put(tmp_path, f"a/{name}.tif", pixels=pixels.astype(dtype))
    assert shades(tmp_path) == [[0, 255], [0, 51]]
    assert shades(tmp_path, value_range=[black, 2 * white - black]) == [[0, 128], [0, 25]]


def test_nan_pixels_are_refused(tmp_path):
    put(tmp_path, "a/hole.tif", pixels=np.array([[np.nan, 1]], "f4"))
    with pytest.raises(PrectrainError, match=r"hole\.tif.*NaN"):
        image_folder(tmp_path)


def test_augmented_images_vary_in_training_only_and_are_normalised_for_the_backbone(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    put(tmp_path, "train/cat/1.png", "train/dog/1.png", pixels=noise)
    write_classes(tmp_path / "val", 1, ["dog"])
    data = augmented_images(tmp_path, size=8, workers=0, predict=tmp_path / "train")
    first, second = (whole(data["train"])[0] for _ in range(2))
    assert first.shape == (2, 3, 8, 8) and not torch.equal(first.sum(0), second.sum(0))
    assert torch.equal(*(whole(data["predict"])[0] for _ in range(2)))
    blue = [-0.485 / 0.229, -0.456 / 0.224, (1 - 0.406) / 0.225]
    assert whole(data["val"])[0].mean((0, 2, 3)).tolist() == pytest.approx(blue)
    pixels = whole(augmented_images(tmp_path, "test_vit", workers=0)["val"])[0]  # its mean and std are 0.5
    assert (pixels.shape[-1], pixels.mean((0, 2, 3)).tolist()) == (160, pytest.approx([-1, -1, 1]))


@pytest.mark.parametrize("key", ["mixup", "cutmix"])
def test_mixed_images_have_labels_in_the_same_shares(tmp_path, key):
    write_classes(tmp_path, 5)
    torch.manual_seed(0)
    data = augmented_images(tmp_path, size=16, workers=0, batch_size=4, **{key: 1.0})
    pixels, labels = whole(data["train"])
    torch.testing.assert_close(pixels[:, 0].mean((1, 2)) * 0.229 + 0.485, labels[:, 0])  # cats are red
    assert ((labels > 0.01) & (labels < 0.99)).any()
    assert whole(data["val"])[1].tolist() == [0, 1]


def test_a_batch_transform_among_those_of_an_image_names_its_key():
    from torchvision.transforms import v2

    with pytest.raises(PrectrainError, match=r"data\.mixup=0\.2"):
        augmented_images(augment=[v2.MixUp(alpha=0.2)])


def test_new_images_get_the_classes_and_the_scale_of_training(tmp_path):
    put(tmp_path, "old/cat/1.tif", "old/dog/1.tif", pixels=np.full((2, 2), 4000, "u2"))
    put(tmp_path, "new/1.tif", pixels=np.full((2, 2), 200, "u2"))
    fitted = json.loads(json.dumps(image_folder(tmp_path / "old")["train"].fitted))
    [batches] = image_folder("gone", predict=tmp_path / "new", fitted=fitted, predict_only=True).values()
    assert batches.classes == ["cat", "dog"]
    assert (whole(batches)[0].mean() + 1) / 2 == pytest.approx(200 / 4095, abs=0.01)
    (tmp_path / "old" / "cat").rename(tmp_path / "old" / "kitten")
    with pytest.raises(PrectrainError, match="not trained on: kitten"):
        image_folder(tmp_path / "old", fitted=fitted)
