import hashlib
import io
import json
import os
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from tdma_scale.errors import DatasetError
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.images import open_upright_rgb
from tdma_scale.shards.write import download as official
from tdma_scale.shards.write.adopting import index_shards
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders, encoded, picture, write
from tests.manual import run_examples
from tests.servers import serving
from tests.shards.sources.reading import files, folders, mask

PNGS = [encoded(picture(seed)) for seed in range(4)]
ROWS = [("a 1.png", "sea lion"), ("b.png", "café"), ("c.png", "sea lion"), ("d.png", "NA")]
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)
TABLES = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "title and blank rows": "Photos of 2026,\n,\n" + CLEAN.replace("\n", "\n\n") + ",\n",
    "no header": CLEAN.partition("\n")[2],
    "pandas": ",Label,File Name\n"
    + "".join(f'{n},"{label}",./{path}\n' for n, (path, label) in enumerate(ROWS)),
    "spaces": CLEAN.replace(",", " , ").rstrip(),
}


def shard(source, dataset, **options):
    shard_dataset(source, dataset, workers=1, **options)
    return open_dataset(dataset)


def labelled(dataset, split="train"):
    """The class id of each of PNGS."""
    ids = [dataset.manifest.classes[label].id for label in dataset.index(split).label]
    found = {dataset.read(split, sample): name for sample, name in enumerate(ids)}
    return [found.get(data) for data in PNGS]


@pytest.fixture
def photos(tmp_path):
    for (path, _), data in zip(ROWS, PNGS, strict=True):
        write(tmp_path / "photos" / path, data)
    return tmp_path / "photos"


@pytest.mark.parametrize("form", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(photos, tmp_path, form):
    table = write(photos / "labels.csv", TABLES[form].encode())
    assert labelled(shard(table, tmp_path / "dataset")) == [label for _, label in ROWS]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode() + b"b.png,dog\n", "line 3 and 'dog' on line 6"),
        (CLEAN.encode() + b"gone.png,dog\nlost.png,dog\n", r"(?s)2 of the images.*no such file"),
        (b"path,colour,kind\nb.png,red,ant\nc.png,red,bee\n", "--label-column"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(photos, tmp_path, text, cause):
    with pytest.raises(DatasetError, match=cause):
        shard(write(photos / "labels.csv", text), tmp_path / "dataset")


@pytest.mark.parametrize("flat", [False, True])
def test_imagenet_lt_lists(real_data, tmp_path, flat):
    listed = (real_data("imagenet-lt-lists") / "ImageNet_LT_test.txt").read_text().splitlines()
    lines = [next(line for line in listed if line.endswith(f" {label}")) for label in (0, 1, 134, 517)]
    for line, data in zip(lines, PNGS, strict=True):
        _, wnid, name = line.split()[0].split("/")
        write(tmp_path / "imagenet/val" / ("" if flat else wnid) / name, data)
    table = write(tmp_path / "ImageNet_LT_test.txt", "\n".join(lines).encode())
    dataset = shard(tmp_path / "imagenet", tmp_path / "dataset", list_file=table)
    assert labelled(dataset, "test") == ["n01440764", "n01443537", "n02012849", "n03126707"]
    assert [name.text for name in dataset.manifest.classes] == ["tench", "goldfish", "crane", "crane"]


def test_places_lt_lists(tmp_path):
    """Its test images lie in one folder, and have only the train list's numbers to go by."""
    train = ["data_256/a/airfield/1.jpg 0", "data_256/a/apartment_building/outdoor/1.jpg 1"]
    train += ["data_256/b/bakery/shop/1.jpg 2", "data_256/c/church/outdoor/1.jpg 3"]
    test = [f"val_256/Places365_val_{number}.jpg {number}" for number in range(4)]
    for split, lines in (("train", train), ("test", test)):
        for line, data in zip(lines, PNGS, strict=True):
            write(tmp_path / "places" / line.split()[0], data)
        table = write(tmp_path / f"Places_LT_{split}.txt", "\n".join(lines).encode())
        dataset = shard(tmp_path / "places", tmp_path / "dataset", list_file=table)
    assert labelled(dataset, "test") == labelled(dataset)
    texts = ["airfield", "apartment building outdoor", "bakery shop", "church outdoor"]
    assert [name.text for name in dataset.manifest.classes] == texts


def test_inaturalist_lists(tmp_path):
    lines = [
        f"train_val2018/{kind}/{label}/{n}.jpg {label}"
        for n, (kind, label) in enumerate([("Aves", 7), ("Plantae", 10)] * 2)
    ]
    for line, data in zip(lines, PNGS, strict=True):
        write(tmp_path / line.split()[0], data)
    names = write(
        tmp_path / "categories.json", b'[{"id": 7, "name": "Pica pica"}, {"id": 10, "name": "Acer"}]'
    )
    table = write(tmp_path / "iNaturalist18_train.txt", "\n".join(lines).encode())
    dataset = shard(tmp_path, tmp_path / "dataset", list_file=table, class_names=names)
    assert labelled(dataset) == ["7", "10", "7", "10"]
    assert [name.text for name in dataset.manifest.classes] == ["Pica pica", "Acer"]


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n2,sea lion\n10,ant\n",
        "\ufeff10\tant\r\n2\tsea lion",
        "sea lion\nant\n",
        "2 sea lion\n10 ant",
    ],
)
def test_class_names(tmp_path, text):
    source, names = (
        class_folders(tmp_path / "source", {"10": 1, "2": 1}),
        write(tmp_path / "names.txt", text.encode()),
    )
    classes = shard(source, tmp_path / "dataset", class_names=names).manifest.classes
    assert [(name.id, name.text) for name in classes] == [("2", "sea lion"), ("10", "ant")]


def test_hugging_face_parquet(tmp_path):
    features = {"info": {"features": {"label": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": [{"bytes": data, "path": None} for data in PNGS], "label": [1, 0, 0, 1]})
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    (tmp_path / "hub/data").mkdir(parents=True)
    pq.write_table(table, tmp_path / "hub/data/train-00000-of-00001.parquet")
    pq.write_table(table[:1], tmp_path / "hub/data/validation-00000-of-00001.parquet")
    dataset = shard(tmp_path / "hub", tmp_path / "dataset")
    assert labelled(dataset) == ["ant", "zebra", "zebra", "ant"]
    assert labelled(dataset, "val") == ["ant", None, None, None]


def test_existing_tars_are_adopted_in_place(tmp_path):
    (tmp_path / "tars").mkdir()
    with webdataset.ShardWriter(str(tmp_path / "tars/part-%02d.tar"), maxcount=3, verbose=0) as writer:
        for number, data in enumerate(PNGS):
            writer.write({"__key__": f"s{number}", "png": data, "cls": number % 2, "txt": "a caption"})
    index_shards([tmp_path / "tars/part-{00..01}.tar"], tmp_path / "dataset", split="train", workers=1)
    assert labelled(open_dataset(tmp_path / "dataset")) == ["0", "1", "0", "1"]
    assert not list((tmp_path / "dataset").glob("*.tar"))
    tar = tmp_path / "tars/part-00.tar"
    tar.write_bytes(tar.read_bytes()[:6144])
    with pytest.raises(DatasetError, match=r"part-00\.tar is not a whole"):
        index_shards([tmp_path / "tars"], tmp_path / "other", split="train", workers=1)


def cifar_archive(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, value in members.items():
            data, member = pickle.dumps(value, protocol=2), tarfile.TarInfo(f"cifar/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.fixture(params=["cifar10", "cifar100"])
def cifar(request, tmp_path):
    pixels, labels = (
        np.random.default_rng(0).integers(0, 256, (80, 3072), np.uint8),
        [n % 4 for n in range(80)],
    )
    names = [b"pear", b"ant", b"sea_lion", b"bee"]
    if request.param == "cifar100":
        batch = {b"data": pixels, b"fine_labels": labels}
        members = {"meta": {b"fine_label_names": names}, "train": batch, "test": batch}
    else:
        members = {
            f"data_batch_{n + 1}": {b"data": pixels[16 * n : 16 * n + 16], b"labels": labels[:16]}
            for n in range(5)
        }
        members |= {
            "batches.meta": {b"label_names": names},
            "test_batch": {b"data": pixels, b"labels": labels},
        }
    return request.param, cifar_archive(tmp_path / "cifar.tar.gz", members), pixels


def test_cifar_gives_the_standard_long_tail(cifar, tmp_path):
    _, archive, pixels = cifar
    dataset = shard(archive, tmp_path / "dataset", imbalance_factor=8)
    assert [name.text for name in dataset.manifest.classes] == ["pear", "ant", "sea lion", "bee"]
    # The published subset: NumPy's global generator, seeded with 0, shuffles each class in turn.
    np.random.seed(0)
    wanted = []
    for label, count in enumerate([20, 10, 5, 2]):
        rows = np.arange(label, 80, 4)
        np.random.shuffle(rows)
        wanted += rows[:count].tolist()
    images = [np.asarray(open_upright_rgb(dataset.read("train", n))) for n in range(len(wanted))]
    assert {image.transpose(2, 0, 1).tobytes() for image in images} == {
        row.tobytes() for row in pixels[wanted]
    }
    assert dataset.manifest.split("test").samples == 80


def test_cifar_leaves_out_classes_and_images(cifar, tmp_path):
    dataset = shard(cifar[1], tmp_path / "dataset", drop_labels=["ant"], exclude=["train#0"])
    assert [name.id for name in dataset.manifest.classes] == ["pear", "sea_lion", "bee"]
    assert dataset.manifest.split("train").class_counts == [19, 20, 20]


def test_the_manual_page(tmp_path):
    for split, counts in (("train_set", (12, 5, 2)), ("test_set", (3, 3, 3))):
        class_folders(
            tmp_path / "parts" / split,
            dict(zip(("sound", "crack", "rust"), counts, strict=True)),
            100 * len(split),
        )
    files(tmp_path / "parts", [f"train_set/crack/{n}_mask.png" for n in range(5)], mask)
    class_folders(tmp_path / "parts", {"to_predict": 4}, 60)
    folders(tmp_path / "shop", "fruit/apple/gala,fruit/apple/fuji,fruit/kiwi,dairy/milk")
    run_examples("datasets.md", tmp_path, numbers=True)


def test_a_recipe_with_no_data_downloads_it(cifar, runs, monkeypatch):
    name, archive, _ = cifar
    data = {"root": str(runs.folder / "new"), "download": name, "imbalance_factor": 4}
    with serving(archive.parent) as server:
        url = f"{server.url}/{archive.name}"
        monkeypatch.setitem(official.ARCHIVES, name, official.Archive(url, "0" * 32))
        with pytest.raises(DatasetError, match="checksum is wrong"):
            runs.train("run", {"data": data})
        monkeypatch.setitem(
            official.ARCHIVES, name, official.Archive(url, hashlib.md5(archive.read_bytes()).hexdigest())
        )
        assert runs.train("run", {"data": data})["stages"]["crt"]["samples"] == 80
    with pytest.raises(ValueError, match="imbalance_factor is 2, but the dataset"):
        runs.train("other", {"data": data | {"imbalance_factor": 2}})


def test_nothing_in_an_archive_runs(tmp_path):
    class Action:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DatasetError, match="Nothing was run"):
        shard(cifar_archive(tmp_path / "cifar.tar.gz", {"meta": Action()}), tmp_path / "dataset")
    assert not (tmp_path / "ran").exists()
