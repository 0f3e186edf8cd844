import pytest
import torch
from PIL import Image

from prectrain.base.errors import PrectrainError
from prectrain.data import folder, image_folder

COLOURS = {"cat": (255, 0, 0), "dog": (0, 0, 255)}


def write_classes(root, count, names=COLOURS):
    for name in names:
        (root / name).mkdir(parents=True)
        for index in range(count):
            red, _, blue = COLOURS[name]
            Image.new("RGB", (20 + index, 12), (red, 20 * index, blue)).save(root / name / f"{index}.PNG")


def whole(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


@pytest.mark.parametrize("budget", [0, folder.IN_MEMORY_BYTES])
def test_a_share_of_each_class_is_held_out(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(folder, "IN_MEMORY_BYTES", budget)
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
    images, labels = whole(image_folder(tmp_path, channels=1)["val"])
    assert (images.shape, labels.tolist()) == ((3, 1, 32, 32), [1, 1, 1])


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
