import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jflaxit.dataset import ImageFolder, ImageTable, PairedImages
from jflaxit.dataset.augment import Normalize, RandomCrop, RandomFlip
from jflaxit.dataset.files import load_preprocessor
from jflaxit.dataset.files.images import list_images
from jflaxit.errors import DataError, MissingDataError
from jflaxit.logdir import RunFolder


@pytest.fixture
def pets(tmp_path, paint):
    """Ten cats with the levels 0 to 9, and five dogs with 10 to 14."""
    for level in range(15):
        paint(f"{'cat' if level < 10 else 'dog'}/{level:03}.png", level)
    return tmp_path


def test_class_folders_give_stratified_disjoint_splits(pets, levels):
    data = ImageFolder(pets, size=(4, 6), batch_size=5)
    images, labels = next(iter(data.loader_train))
    assert (images.shape, images.dtype, labels.dtype) == ((5, 4, 6, 3), np.float32, np.int32)
    assert data.class_names == ["cat", "dog"]
    train, valid = levels(data.loader_train), levels(data.loader_valid)
    assert [label for _, label in valid] == [0, 0, 1]
    assert sorted(train + valid) == [(level, level // 10) for level in range(15)]


@pytest.mark.parametrize(
    ("train", "valid"), [("train", "valid"), ("Training", "val"), ("zip/seg_train/seg_train", "zip/seg_val")]
)
def test_validation_folders_use_the_training_ids(tmp_path, paint, levels, train, valid):
    for folder in (f"{train}/a", f"{train}/b", f"{train}/c", f"{valid}/b", f"{valid}/c"):
        paint(f"{folder}/1.png", ord(folder[-1]))
    data = ImageFolder(tmp_path, size=4)
    assert len(data.dataset_train) == 3
    assert levels(data.loader_valid) == [(ord("b"), 1), (ord("c"), 2)]
    paint(f"{valid}/d/1.png")
    with pytest.raises(DataError, match="'d' is not a class"):
        ImageFolder(tmp_path, size=4)


def test_the_test_folder_is_never_used_for_validation(tmp_path, paint, levels):
    for level, name in enumerate(["train/a/1", "train/a/2", "train/b/1", "train/b/2", "test/b/deeper/1"]):
        paint(f"{name}.png", level)
    data = ImageFolder(tmp_path, size=4, valid_size=0.5)
    assert (len(data.dataset_train), len(data.dataset_valid)) == (2, 2)
    assert levels(data.loader_test) == [(4, 1)]


def test_a_class_may_be_called_train(tmp_path, paint):
    for name in ("bus", "test_tube", "train"):
        paint(f"{name}/1.png")
    (tmp_path / "empty").mkdir()
    assert ImageFolder(tmp_path, valid_size=0).class_names == ["bus", "test_tube", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no images"),
        (["1"], "labeled=False"),
        (["train/1", "test/1"], "not in class folders"),
        (["train/a/1", "extra/a/1"], "unclear"),
        (["valid/a/1", "test/a/1"], "unclear"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no class folders")
def test_a_folder_without_clear_classes_is_refused(tmp_path, paint, names, message):
    for name in names:
        paint(f"{name}.png")
    with pytest.raises(DataError, match=message):
        ImageFolder(tmp_path)


def test_images_without_a_class_are_left_out_aloud(tmp_path, paint):
    for name in ("train/a/1", "train/b/1", "train/stray", "test/1"):
        paint(f"{name}.png")
    with pytest.warns(UserWarning, match="left out") as caught:
        data = ImageFolder(tmp_path, valid_size=0)
    assert (len(caught), len(data.dataset_train), data.dataset_test) == (2, 2, None)


def test_unlabeled_folders_give_images_alone(tmp_path, paint, levels):
    for level, name in enumerate(["train/1", "train/a/2", "test/3"]):
        paint(f"{name}.png", level)
    data = ImageFolder(tmp_path, labeled=False, valid_size=0)
    assert (levels(data.loader_train), levels(data.loader_test)) == ([(0,), (1,)], [(2,)])
    assert levels(ImageFolder(tmp_path / "test", labeled=False, valid_size=0).loader_train) == [(2,)]


@pytest.mark.parametrize(("room", "cached"), [(0, 0), (5.5, 5), (13, 13), (99, 15)])
def test_images_are_cached_within_the_budget_and_read_again_beyond_it(pets, paint, levels, room, cached):
    data = ImageFolder(pets, size=4, cache_mb=room * 4 * 4 * 3 / 2**20, batch_size=2, num_workers=2)
    assert len(set(levels(data.loader_train) + levels(data.loader_valid))) == 15
    for path in pets.glob("*/*.png"):
        paint(path, 200)
    assert sum(level < 200 for level, _ in levels(data.loader_train) + levels(data.loader_valid)) == cached


def test_crops_and_scaling_reach_validation_and_prediction_but_nothing_random_does(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    for name in ("train/a", "train/b", "valid/a"):
        (tmp_path / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / name / "1.png")
    data = ImageFolder(tmp_path, size=8, augment=[RandomFlip(), RandomCrop(4), Normalize(1, 2)])
    expected = (pixels[None, 2:6, 2:6] / 127.5 - 2) / 2
    restored = load_preprocessor(json.loads(json.dumps(data.preprocessing)))
    for found in (
        next(iter(data.loader_valid))[0],
        data.samples_valid[0],
        restored(data.dataset_valid.paths),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    epochs = [np.asarray(next(iter(data.loader_train))[0]) for _ in range(2)]
    assert epochs[0].shape == (2, 4, 4, 3)
    assert not np.array_equal(*epochs)


def test_a_table_finds_its_images_however_it_names_them(pets, write, levels):
    rows = ["cat/001.png,x", "cat\\002.png,x", "007,x", "DOG/010.PNG,y", f"{pets}/dog/011.png,y", "007.png,x"]
    data = ImageTable(write("File,Kind\n" + "\n".join(rows)), path="file", label="kind", valid_size=0)
    assert levels(data.loader_train) == [(1, 0), (2, 0), (7, 0), (10, 1), (11, 1)]


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ("dog/001.png,y", MissingDataError, "row 3, column 'path'.*'dog/001.png'"),
        ("002.png,y", DataError, "row 3, column 'path'.*could be any of"),
        ("cat/001.png,y", DataError, "row 3, column 'label'.*'x' in row 2"),
        ("cut.jpg,y", DataError, "row 3, column 'path'.*cut.jpg"),
    ],
)
def test_a_bad_row_is_named_with_its_file(pets, write, paint, row, error, message):
    paint("dog/002.png")
    cut = paint("cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-12])
    with pytest.raises(error, match=message):
        list(ImageTable(write(f"path,label\ncat/001.png,x\n{row}\n"), pets, valid_size=0).loader_train)


@pytest.mark.parametrize("layout", ["{split}/{side}", "{side}/{split}"])
def test_pairs_are_matched_by_name(tmp_path, paint, levels, layout):
    for level, (split, name) in enumerate([("train", "a"), ("train", "a b"), ("val", "a")]):
        paint(f"{layout.format(split=split, side='A')}/{name}.png", level)
        paint(f"{layout.format(split=split, side='B')}/{name}.bmp", level + 100)
    data = PairedImages(tmp_path, "A", "B", size=4, channels=(1, 3))
    assert (levels(data.loader_train), levels(data.loader_valid)) == ([(0, 100), (1, 101)], [(2, 102)])
    assert [image.shape for image in data.dataset_train[-1]] == [(4, 4, 1), (4, 4, 3)]
    paint(f"{layout.format(split='train', side='B')}/lone.png")
    with pytest.raises(DataError, match=r"no partner.*lone\.png"):
        PairedImages(tmp_path, "A", "B")


def test_pairs_side_by_side_are_cut_cleanly(tmp_path):
    Image.fromarray(np.repeat([[0, 255]], 16, 1).repeat(16, 0).astype(np.uint8)).save(tmp_path / "1.png")
    inputs, targets = PairedImages(tmp_path, "right", "left", size=4, valid_size=0).dataset_train[0]
    assert (inputs.min(), targets.max()) == (1, -1)
    with pytest.raises(MissingDataError, match="side by side"):
        PairedImages(tmp_path)


@pytest.mark.extended
def test_images_and_labels_equal_those_of_torchvision(tmp_path):
    from torchvision import datasets, transforms

    random = np.random.default_rng(0)
    for name in ("b/1", "b/2", "a/1"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(random.integers(256, size=(30, 41, 3), dtype=np.uint8)).save(tmp_path / f"{name}.png")
    steps = [transforms.Resize((16, 20)), transforms.ToTensor(), transforms.Normalize([0.5], [0.5])]
    theirs = datasets.ImageFolder(tmp_path, transforms.Compose(steps))
    images, labels = ImageFolder(tmp_path, size=(16, 20), valid_size=0).samples_train
    assert labels.tolist() == theirs.targets
    np.testing.assert_allclose(images, [image.permute(1, 2, 0).numpy() for image, _ in theirs], atol=1e-6)


def test_each_table_names_the_images_beside_it_or_else_those_beside_the_training_table(
    tmp_path, paint, write, levels
):
    for level, name in enumerate(["train/0.png", "train/1.png", "test/0.png", "test/1.png"]):
        paint(name, level)
    train = write("path,label\n0.png,a\n1.png,b\n", "train/labels.csv")
    test = write("path,label\n0.png,b\n1.png,a\n", "test/labels.csv")
    (tmp_path / "lists").mkdir()
    data = ImageTable(train, valid=write("path,label\n1.png,b\n", "lists/valid.csv"), test=test)
    assert levels(data.loader_test) == [(2, 1), (3, 0)] and levels(data.loader_valid) == [(1, 1)]
    with pytest.raises(DataError, match=r"has the label 'a' in row 2 of .*train"):
        ImageTable(train, root=tmp_path / "train", test=test)


@pytest.mark.parametrize("splits", [("TrainingSet", "TestSet"), ("trainset", "testdata")])
def test_joined_words_name_splits(tmp_path, paint, splits):
    for level in range(4):
        paint(f"{splits[level // 2]}/{('cat', 'dog')[level % 2]}/0.png", level)
    data = ImageFolder(tmp_path, valid_size=0)
    assert data.class_names == ["cat", "dog"] and len(data.dataset_test) == 2


def test_a_copy_of_the_set_among_its_classes_is_refused(pets, paint):
    paint("pets/cat/0.png"), paint("pets/dog/0.png")
    with pytest.raises(DataError, match="which are classes beside it too"):
        ImageFolder(pets)


@pytest.mark.parametrize("held_out", ["{side}/test", "val/{side}"])
def test_held_out_pairs_beside_loose_ones_are_refused(tmp_path, paint, held_out):
    for side in ("input", "target"):
        paint(f"{side}/a.png"), paint(f"{held_out.format(side=side)}/b.png")
    with pytest.raises(DataError, match=r"train, valid (and|or) test"):
        PairedImages(tmp_path)


def test_pairs_with_equal_targets_stay_on_one_side_unless_those_are_blank(tmp_path, paint):
    for index in range(60):
        paint(f"input/{index}.png", index)
        pixels = np.arange(120).reshape(10, 12) + index // 2 if index < 40 else np.zeros((10, 12))
        Image.fromarray(np.uint8(pixels)).save(paint(f"target/{index}.png"))
    data = PairedImages(tmp_path, valid_size=0.4)
    train, valid = (
        {int(Path(path).stem) for path in part.paths} for part in (data.dataset_train, data.dataset_valid)
    )
    assert {index // 2 for index in train} & {index // 2 for index in valid} <= set(range(20, 30))
    assert max(train) >= 40 and max(valid) >= 40


def test_a_pair_of_which_only_one_is_turned_is_refused(tmp_path, paint):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (12, 10)).save(paint("input/a.jpg"), exif=exif)
    target = paint("target/a.png")
    with pytest.raises(DataError, match="only one is turned"):
        PairedImages(tmp_path, size=4, valid_size=0).dataset_train[0]
    Image.new("RGB", (10, 12)).save(target)
    assert PairedImages(tmp_path, size=4, valid_size=0).dataset_train[0][1].shape == (4, 4, 3)


@pytest.mark.parametrize("logdir", ["log/run", "run", "."])
def test_the_plots_of_a_run_are_not_data(pets, paint, logdir):
    paint(RunFolder(pets / logdir).claim("plots", "confusion.png"))
    assert ImageFolder(pets).class_names == ["cat", "dog"] and len(list_images(pets)) == 15


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cat/1.png"], "only the class 'cat'"),
        (["cat/1.png", "Cat./1.png"], "both 'Cat.' and 'cat'"),
    ],
)
def test_class_folders_that_look_like_a_slip_are_refused(tmp_path, paint, files, message):
    for name in files:
        paint(name)
    with pytest.raises(DataError, match=message):
        ImageFolder(tmp_path)


@pytest.mark.parametrize("name", ["1.dcm", "download"])
def test_a_class_of_pictures_that_are_not_read_does_not_vanish(pets, name):
    (pets / "fox").mkdir()
    (pets / "fox" / name).write_bytes(b"\x89PNG")
    with pytest.raises(DataError, match=f"fox holds no image of a known type.* {name}"):
        ImageFolder(pets)


def test_a_folder_of_annotations_is_no_class(pets):
    (pets / "boxes").mkdir()
    (pets / "boxes/000.xml").touch()
    with pytest.warns(UserWarning, match="boxes holds no images"):
        assert ImageFolder(pets).class_names == ["cat", "dog"]
