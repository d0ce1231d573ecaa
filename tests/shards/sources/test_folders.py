import random
import re
import shlex

import pytest
from PIL import Image

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.images import UnreadableImage
from tdma_scale.shards.sources.samples import Sample
from tdma_scale.shards.walking import walk_images
from tests.images import write
from tests.shards.sources.reading import classes, files, folders, mask, photo, read, said

BOTH = {"train": "a b", "test": "a b"}


def with_classes(*splits):
    return ",".join(f"{split}/{name}" for split in splits for name in "ab")


@pytest.mark.parametrize(
    "splits",
    [
        ("train_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training Data", "Testing Data"),
        ("trainingSet", "testSet"),
        ("trainset", "TEST"),
        ("train2017", "test2017"),
        ("cars_train", "cars_test"),
        ("1. training", "2. final test"),
        ("entraînement", "prueba"),
        ("训练集", "测试集"),
        ("archive/pets/train", "archive/pets/test"),
        ("test_data/train", "test_data/test"),
        ("Final_Training/Images", "Final_Test/Images"),
        ("train/train", "test"),
        ("data", "test"),
        ("tr", "te"),
    ],
)
def test_splits_however_they_are_called(tmp_path, splits):
    source = read(folders(tmp_path, with_classes(*splits)))
    assert classes(source) == BOTH
    assert all(sample.origin.startswith(f"{splits[0]}/") for sample in source.splits["train"])


@pytest.mark.parametrize(
    ("names", "expected", "remark"),
    [
        ("bus,car,train", {"train": "bus car train"}, None),
        ("bus,train", {"train": "bus train"}, None),
        ("bullet_train,test_tube", {"train": "bullet_train test_tube"}, None),
        ("ant,bee,cat,test,train", {"train": "ant bee cat test train"}, None),
        ("train,unknown,bus", {"train": "bus train unknown"}, None),
        ("train/train,train/bus,test/train,test/bus", {"train": "bus train", "test": "bus train"}, None),
        ("bus/images,train/images", {"train": "bus train"}, None),
        ("bus/day,bus/night,train/day,train/night", {"train": "bus train"}, "gathers"),
        ("train/day,train/night,test/day,test/night", {"train": "day night", "test": "day night"}, None),
        ("test/a,test/b", {"test": "a b"}, None),
        ("photos/a,photos/b", {"train": "a b"}, "inside photos/"),
        ("a/a,b/b", {"train": "a b"}, None),
        ("a,a/more,b", {"train": "a b"}, "gathers"),
        ("a/40X,a/100X,b/40X,b/100X", {"train": "a b"}, "gathers"),
        ("a/patient_01,a/patient_02,b/patient_01,b/patient_03", {"train": "a b"}, "gathers"),
        ("a/patientA,a/patientB,b/patientA,b/patientB", {"train": "a b"}, "gathers"),
        ("a/train,a/test,b/train,b/test", BOTH, "inside each class"),
        ("bus/train,bus/val,train/train,train/val", dict.fromkeys(["train", "val"], "bus train"), "inside"),
        ("train/bus,train/train,test/train", {"train": "bus train", "test": "train"}, None),
        ("my_train/a,my_train/b,testing_photos", {"train": "a b"}, "Left out testing_photos/"),
        ("a/2024-01-02,a/2024-05-06,b", {"train": "a b"}, "gathers"),
        ("train/a,train/b,train/c,val/c,test/a,test/d", {"train": "a b c", "val": "c", "test": "a d"}, None),
        ("train/a,train/b,test", {"train": "a b"}, "Left out test/, which has no labels"),
        ("train/a,train/b,test/test", {"train": "a b"}, "Left out test/"),
        ("train/a,train/b,test/unknown", {"train": "a b"}, "Left out test/"),
        ("train/a,train/b,test/batch1,test/batch2", {"train": "a b"}, "Left out test/"),
        ("train/a,train/b,unlabeled", {"train": "a b"}, "Left out unlabeled/"),
        ("train/a/images,train/b/images,val/images", {"train": "a b"}, "Left out val/"),
        (with_classes("seg_train/seg_train", "seg_test") + ",seg_pred/seg_pred", BOTH, "Left out seg_pred/"),
        (with_classes("train", "test") + ",.", BOTH, "2 images above the classes"),
        (with_classes("train", "field"), {"train": "a b", "field": "a b"}, None),
        (
            with_classes("train", "test_a", "test_b"),
            dict.fromkeys(["train", "test_a", "test_b"], "a b"),
            None,
        ),
        (with_classes("north", "south"), {"north": "a b", "south": "a b"}, "none is called train"),
        ("a/train,a/test,b/train,b/test,c/train", {"train": "a b c", "test": "a b"}, "inside each class"),
    ],
)
def test_structure(tmp_path, names, expected, remark):
    source = read(folders(tmp_path, names))
    assert classes(source) == expected
    assert remark in said(source) if remark else not source.remarks


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("train,test", "splits without labels"),
        ("train_images,test_images,extra", "splits without labels"),
        ("train/train,test1/test1", "splits without labels"),
        ("train/images,valid/images", "splits without labels"),
        ("images/train,images/val", "splits without labels"),
        ("cats_train,cats_test,dogs_train,dogs_test", "splits without labels"),
        ("train,test/a,test/b", "train has no class folders"),
        ("train/p1,train/p2,test/p3,test/p4", "are not classes"),
        ("train/a,train/b,figures", "--exclude '/figures/'"),
        (with_classes("train", "test", "xray/train", "xray/test"), "--exclude '/xray/'"),
        (with_classes(".", "flowers"), "unpacked twice.*--exclude '/flowers/'"),
        ("a/train,a/test,b/train,b/test,c", "not all of c/"),
        (with_classes("nut/train", "nut/test", "bolt/train", "bolt/test"), "several datasets"),
        ("fruit/apple,fruit/kiwi,bread", "--class-level 2: 3 classes"),
        ("train/fruit/apple,train/fruit/kiwi,train/dairy/milk", "--class-level 1: 2 classes"),
        (with_classes("8863", "8864", "8865", "8867"), "--class-level 2: 2 classes"),
        ("apple/healthy,apple/scab,grape/healthy,grape/rot", "--class-level 1,2: 4 classes"),
    ],
)
def test_doubtful_structure_is_refused(tmp_path, names, cause):
    with pytest.raises(DatasetError, match=cause):
        read(folders(tmp_path, names))


NESTED = "fruit/apple/gala,fruit/apple/fuji,fruit/kiwi/images,dairy/milk"


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (NESTED, {"class_level": 1}, {"train": "dairy fruit"}),
        (NESTED, {"class_level": "2"}, {"train": "apple kiwi milk"}),
        (NESTED, {"class_level": "last"}, {"train": "fuji gala kiwi milk"}),
        (NESTED, {"class_level": "1,2"}, {"train": "dairy/milk fruit/apple fruit/kiwi"}),
        (with_classes("train/x", "test/x", "train/y"), {"class_level": 2}, BOTH),
        (with_classes("north", "south"), {"class_level": 1}, {"train": "north south"}),
        (with_classes("north", "south"), {"class_level": 2}, {"train": "a b"}),
        (
            "train/a/x,train/a/y,train/b/z,test/a/x,test/a/y",
            {"class_level": 1},
            {"train": "a b", "test": "a"},
        ),
        ("train,test", {"class_level": 1}, {"train": "test train"}),
        ("bus/city,bus/school,train/steam,train/diesel", {"class_level": 1}, {"train": "bus train"}),
        ("train/a,train/b,figures", {"split": "train"}, {"train": "a b"}),
        ("train/a,train/b,figures", {"exclude": ["/figures/"]}, {"train": "a b"}),
        ("train/a,train/b,figures", {"drop_labels": ["figures"]}, {"train": "a b"}),
        (with_classes(".", "flowers"), {"drop_labels": ["flowers"]}, {"train": "a b"}),
        (with_classes("train", "Validation"), {"split": "val"}, {"val": "a b"}),
        (with_classes("train_set", "test_set"), {"split": "test_set"}, {"test_set": "a b"}),
        (with_classes("train", "test") + ",train/train", {"drop_labels": ["train"]}, BOTH),
    ],
)
def test_options_settle_the_structure(tmp_path, names, options, expected):
    assert classes(read(folders(tmp_path, names), **options)) == expected


def test_every_image_keeps_its_split_and_class_in_random_layouts(tmp_path):
    choose = random.Random(0)
    for attempt in range(30):
        form = choose.choice(["{0}", "{0}_set", "seg_{0}/seg_{0}", "all/{0}", "pets-{0}/images"])
        names = choose.sample(["bus", "train", "sea lion", "7", "test tube", "day", "mask", "a,b"], 4)
        inner = choose.choice(["", "images/", "patient{}/"])
        expected = {
            f"{form.format(split)}/{name}/{inner.format(n)}{n}.png": (split, name)
            for split in ("train", "val", "test")
            for name in (names if split == "train" else choose.sample(names, choose.randint(2, 4)))
            for n in range(choose.randint(1, 3))
        }
        source = read(files(tmp_path / str(attempt), expected))
        found = {one.origin: (split, one.label) for split, part in source.splits.items() for one in part}
        assert found == expected


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        ("{c}/{n}.jpg", "{c}/{n}.png"),
        ("{c}/{n}.png", "{c}/{n}.bmp"),
        ("{c}/scan ({n}).png", "{c}/scan ({n})_mask_1.png"),
        ("{c}/{n}.jpg", "{c}/{n}_GT.jpg"),
        ("{c}/{n}.png", "{c}/{n}-roi.png"),
        ("{c}/{n}.png", "{c}/m_{n}.png"),
        ("{c}/images/{n}.jpg", "{c}/defects/{n}.png"),
        ("{c}/img{n}.tif", "{c}/Mask{n}.tif"),
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("images/{c}/{n}.jpg", "annotations/{c}/{n}.png"),
        ("{c}/{n}.jpg", "SegmentationClass/{c}{n}.png"),
        ("train/{c}/{n}.png", "ground_truth/{c}/{n}_mask.png"),
        ("train/{c}/{n}.png", "train_labels/{c}/{n}.png"),
        ("{c}/{n}_img.png", "{c}/{n}_roi.png"),
        ("{c}/{c}_{n}.png", "{c}/{c}_{n}m.png"),
        ("{c}/{n}.png", "{c}/m{n}.png"),
        ("{c}/{n}_training.tif", "{c}/{n}_manual1.png"),
        ("{c}/Image_{n}L.jpg", "{c}/Image_{n}L_1stHO.png"),
        ("{c}/{n}.jpg", "{c}/{n}_instance_ids.png"),
        ("{c}/{n}.jpg", "{c}/binary/{n}.png"),
        ("{c}/{c}{n}.jpg", "silhouettes/{c}{n}.png"),
        ("{c}/{c}{n}.jpg", "roi/{c}{n}_roi.png"),
    ],
)
def test_masks_are_refused_and_the_remedy_leaves_the_photos(tmp_path, photos, masks):
    photos, masks = ([form.format(c=c, n=n) for c in "ab" for n in range(3)] for form in (photos, masks))
    files(files(tmp_path, photos), masks, mask)
    with pytest.raises(DatasetError, match="masks among the photos: 6 files") as refusal:
        read(tmp_path)
    remedy = shlex.split(re.search("with (--exclude.*), or", str(refusal.value))[1])
    source = read(tmp_path, exclude=remedy[1::2])
    assert [sample.origin for sample in source.splits["train"]] == photos
    assert classes(source) == {"train": "a b"}


def test_masks_under_any_name_are_known_by_their_sizes(tmp_path):
    for n in range(4):
        write(tmp_path / f"scans/{n}.jpg", photo("jpg", (40 + n, 30)))
        write(tmp_path / f"outlines/{n}.png", mask("png", (40 + n, 30)))
    with pytest.raises(DatasetError, match="--exclude outlines/"):
        read(tmp_path)
    assert classes(read(tmp_path, keep_masks=True)) == {"train": "outlines scans"}


def test_a_remedy_that_would_lose_photos_says_so(tmp_path):
    files(files(tmp_path, ["a/0.jpg", "b/0.jpg", "b/1.png"]), ["a/0.png", "b/0.png"], mask)
    with pytest.raises(DatasetError, match=r"also matches 1 file like b/1\.png"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("photos", "drawings"),
    [
        (["with_mask/{}.jpg", "without_mask/{}.jpg", "mask/mask_{}.png"], []),
        (["photo/{}.jpg"], ["drawing/{}.png"]),
        (["photo/{}.jpg", "painting/{}.jpg"], ["drawing/{}.png"]),
        (["a/{}_left.png", "a/{}_right.png", "b/{}_left.png"], []),
        ([], ["mask/{}.png", "label/{}.png", "cat/{}.png", "cat/{}_flipped.png"]),
        (["a/{}.jpg", "a/{}.png", "b/{}.jpg"], []),
    ],
)
def test_pictures_that_are_no_masks(tmp_path, photos, drawings):
    for forms, content in ((photos, photo), (drawings, mask)):
        files(tmp_path, [form.format(n) for form in forms for n in range(3)], content)
    assert len(read(tmp_path).splits["train"]) == 3 * len(photos + drawings)


@pytest.mark.parametrize("name", ["clothing", "grocery", "leaves", "solar", "waste"])
def test_the_photo_sets_raise_no_alarm_until_masks_are_added(real_data, tmp_path, name):
    root = real_data(f"photo-sets-{name}") / "photo-sets" / name
    whole, train = read(root), read(root / "train")
    assert whole.remarks == train.remarks == []
    assert {one.origin for part in whole.splits.values() for one in part} == {
        str(file.relative_to(root)) for file in root.glob("*/*/*.jpg")
    }
    for n, sample in enumerate(train.splits["train"][::90]):
        image = Image.open(write(tmp_path / f"{'ab'[n % 2]}/{n}.jpg", sample.read()))
        image.convert("L").point(lambda value: 255 * (value > 128)).save(tmp_path / f"{'ab'[n % 2]}/{n}.png")
    with pytest.raises(DatasetError, match=r"--exclude '\*\.png'"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("glob", "left"),
    [
        ("*.jpg", "a/0.png a/old/1.png b/old.png"),
        ("old", "a/0.png b/0.jpg b/old.png"),
        ("**/old/**", "a/0.png b/0.jpg b/old.png"),
        ("a/*", "b/0.jpg b/old.png"),
        ("*old*", "a/0.png b/0.jpg"),
        ("./b/[0-9].jpg", "a/0.png a/old/1.png b/old.png"),
        ("{root}/a/old", "a/0.png b/0.jpg b/old.png"),
    ],
)
def test_exclude(tmp_path, glob, left):
    files(tmp_path, ["a/0.png", "a/old/1.png", "b/0.jpg", "b/old.png"])
    source = read(tmp_path, exclude=[glob.format(root=tmp_path), "*.gif"])
    assert " ".join(sorted(sample.origin for sample in source.splits["train"])) == left
    assert f": {4 - len(left.split())} file" in said(source)
    assert "'*.gif' matches no file" in said(source)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"drop_labels": ["kittn"]}, "Did you mean 'kitten'"),
        ({"drop_labels": ["kitten", "dog"]}, "leave no image"),
        ({"exclude": ["*"]}, "leaves none"),
        ({"exclude": [""]}, "needs a glob"),
        ({"class_level": "0"}, "a number from 1"),
        ({"group_pattern": "("}, "not a regular expression"),
        ({"group_pattern": "patient"}, "gives no image a group"),
        ({"group_column": "patient"}, "has no columns"),
    ],
)
def test_mistaken_options(tmp_path, options, cause):
    with pytest.raises(UserError, match=cause):
        read(folders(tmp_path, "kitten,dog"), **options)


@pytest.mark.parametrize("place", ["c", "a/more"])
@pytest.mark.parametrize(("loops", "cause"), [(False, "is its drive mounted"), (True, "in a loop")])
def test_a_broken_link_to_a_folder_is_named(tmp_path, place, loops, cause):
    link = folders(tmp_path, "a,b") / place
    link.symlink_to(link if loops else tmp_path / "drive/c")
    with pytest.raises(DatasetError, match=f"{place} cannot be read: a link to .*{cause}"):
        read(tmp_path)
    assert classes(read(tmp_path, exclude=[f"/{place}"])) == {"train": "a b"}
    assert str(link) in walk_images(tmp_path)
    with pytest.raises(UnreadableImage, match=cause):
        Sample.of_file(place, "", str(link)).read()


def test_a_link_back_up_adds_nothing(tmp_path):
    folders(tmp_path, "photos/a,photos/b,private")
    (tmp_path / "photos/a/top").symlink_to("..")
    (tmp_path / "photos/b/above").symlink_to("../..")
    assert len(read(tmp_path / "photos").splits["train"]) == 4


@pytest.mark.parametrize(
    "form",
    [
        "{c}/patient{g}_{n}.png",
        "{c}/{g}_{side}.png",
        "{c}/2024_site{g}_000{n}.png",
        "{c}/{name}_{n}.png",
        "{c}/{name}_jpg.rf.{n}f3{g}a.png",
        "{c}/video{g}/{n}.png",
    ],
)
def test_obvious_groups_are_noticed_and_the_pattern_finds_them(tmp_path, form):
    names = ["ann", "bob", "eve", "joe", "kim", "lee"]
    subjects = {
        form.format(c="ab"[g % 2], g=g, n=n, name=names[g], side=["left", "right"][n]): g
        for g in range(6)
        for n in range(2)
    }
    (pattern,) = shlex.split(re.search("--group-pattern (.*)\\.$", said(read(files(tmp_path, subjects))))[1])
    samples = read(tmp_path, group_pattern=pattern).splits["train"]
    assert (
        len({one.group for one in samples})
        == len({(one.group, subjects[one.origin]) for one in samples})
        == 6
    )


@pytest.mark.parametrize(
    "form", ["{c}/IMG_{n}.png", "{c}/n0{c}_{n}.png", "{c}/cat{c}.{n}.png", "{c}/{n}.png"]
)
def test_ordinary_names_are_no_groups(tmp_path, form):
    assert read(files(tmp_path, [form.format(c=n % 5, n=n) for n in range(40)])).remarks == []


def test_groups_across_splits_and_images_without_one_are_reported(tmp_path):
    files(tmp_path, ["train/a/p1_0.png", "train/b/p2_0.png", "train/b/x.png", "test/a/p1_1.png"])
    source = read(tmp_path, group_pattern=r"p(\d)_")
    assert [sample.group for sample in source.splits["train"]] == ["1", "2", ""]
    assert "on its own: 1 image" in said(source)
    assert "In both test and train, which flatters the score: 1 group" in said(source)
