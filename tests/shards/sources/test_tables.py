import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.class_names import read_class_names
from tdma_scale.shards.sources.classes import default_text
from tdma_scale.shards.sources.reading import SourceOptions, read_source
from tests.images import write
from tests.shards.sources.reading import classes, files, mask, photo, read, said


@pytest.fixture
def table(tmp_path):
    """Reads a table of images 0.jpg, 1.jpg and so on. Slashes with spaces around them end its lines."""
    files(tmp_path, [f"{n}.jpg" for n in range(12)])
    return lambda text, **options: read(
        write(tmp_path / "labels.csv", text.replace(" / ", "\n").encode()), **options
    )


def labels(source):
    return [sample.label for sample in source.splits["train"]]


def listing(cells):
    return "image,label\n" + "".join(f'{n}.jpg,"{cell}"\n' for n, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("filename, cat, dog / 0.jpg, 1, 0 / 1.jpg, 0, 1", {}),
        ("image,cat,dog,UNK / 0,1.0,0.0,0.0 / 1,0.0,1.0,0.0", {}),
        ("image;cat;dog / 0;1,0;0,0 / 1;0,0;1,0", {}),
        (",file,cat,dog / 0,0.jpg,True,False / 1,1.jpg,False,True", {}),
        ("file,cat,dog / 0.jpg,x, / 1.jpg,,x", {}),
        ("file,cat,dog / 0.jpg,1.00e+00,0.00e+00 / 1.jpg,0.00e+00,1.00e+00", {}),
        ("file,label,split / 0.jpg,cat,train / 1.jpg,dog,train / 2.jpg,,test", {}),
        ("annotation_id,annotator,choice,image,notes / 1,1,cat,0.jpg,dim / 2,1,dog,1.jpg,", {}),
        ("file cat dog / 0.jpg 1 0 / 1.jpg 0 1", {}),
        ("file,patient_id,age,cat,dog,fox / 0.jpg,a,61,1,0,0 / 1.jpg,b,47,0,1,0", {}),
        ("file,cat,dog,blurry / 0.jpg,1,0,1 / 1.jpg,0,1,0", {"label_column": "cat,dog"}),
        ("file,cat,dog,fox / 0.jpg,1,0,0 / 1.jpg,0,1,0 / 2.jpg,0,0,1", {"drop_labels": ["fox"]}),
        ("file,label,male,female / 0.jpg,cat,1,0 / 1.jpg,dog,0,1", {}),
        ("file,patient_id,diagnosis / 0.jpg,a,cat / 1.jpg,b,dog", {}),
        ("file,class,dataset / 0.jpg,cat,vienna / 1.jpg,dog,sydney", {}),
        ("file,label / 0.jpg,['cat'] / 1.jpg,['dog']", {}),
        ("0.jpg  1.0    cat / 1.jpg  0.0    dog", {"label_column": "3"}),
        ("0.jpg cat indoor / 1.jpg dog outdoor", {"label_column": "2"}),
        ("0.jpg,cat,7 / 1.jpg,dog,8", {"label_column": "2", "path_column": "1"}),
        ("file label site / 0.jpg cat north / 1.jpg dog south", {}),
        ("file name   class   site / 0.jpg       cat     far north / 1.jpg       dog     south", {}),
        ("0.jpg cat train / 1.jpg dog train / 2.jpg cat test", {}),
        ("file,label,Usage / 0.jpg,cat,Training / 1.jpg,dog,Training / 2.jpg,cat,Test", {}),
        ("file,label / 0.jpg,cat / 1.jpg,dog / 2.jpg,cat;dog", {"drop_labels": ["cat;dog"]}),
        ("file,label / 0.jpg,cat / 1.jpg,dog / gone.jpg,cat / lost.jpg,", {"exclude": ["gone*", "lost*"]}),
    ],
)
def test_tables_of_a_cat_and_a_dog(table, text, options):
    assert labels(table(text, **options)) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0.jpg  1.0    mono / 1.jpg  0.0    poly", r"--label-column: 2 \(such as '1.0'\), 3"),
        ("0.jpg 1.0 mono / 1.jpg 0.0 poly", "--label-column"),
        ("0.jpg cat   indoor / 1.jpg horse outdoor", "--label-column"),
        ("0.jpg 3 golden retriever / 1.jpg 5 pug", "--label-column"),
        ("0.jpg 4 0 / 1.jpg 3", "an image has one label"),
        ("file,cat,dog / 0.jpg,1,0 / 1.jpg,1,1 / 2.jpg,0,1", "line 3, marks several.*an image has one label"),
        ("file,cat,dog / 0.jpg,1,0 / 1.jpg,0,1 / 2.jpg,0,1 / 3.jpg,NaN,1", "line 5, has 'NaN' under 'cat'"),
        ("file,cat,dog / 0.jpg,0.9,0.1 / 1.jpg,0.2,0.8", "--label-column"),
        ("file,diagnosis,male,female / 0.jpg,flu,1,0 / 1.jpg,cold,0,1", "--label-column"),
        ("file,grade,male,female / 0.jpg,3,1,0 / 1.jpg,2,0,1", "--label-column"),
    ],
)
def test_doubtful_tables_are_refused(table, text, cause):
    with pytest.raises(DatasetError, match=cause):
        table(text)


def test_a_row_with_no_mark_is_not_given_a_class(table):
    source = table("file,A+,A- / 0.jpg,1,0 / 1.jpg,0,1 / 2.jpg,0,0")
    assert labels(source) == ["A+", "A-"]
    assert list(source.unusable["train"]) == ["2.jpg"]


def test_columns_are_judged_by_the_whole_of_a_sorted_list(table):
    with pytest.raises(DatasetError, match="--label-column"):
        table("0.jpg 1.0 mono\n" * 3000 + "1.jpg 0.0 poly\n" * 3000)


@pytest.mark.parametrize(
    "cells",
    [
        ["healthy", "rust;scab"],
        ["healthy", "rust | scab"],
        ["rust", "scab", "rust scab"],
        ["rust", "scab", "rust, scab"],
        ["rust", "rust,scab"],
        ["rust", "leaf spot", "rust+leaf spot"],
        ["7", "4 0"],
        ["4", "0", "4,0"],
        ["['rust']", "['rust', 'scab']"],
        ["rust", '{""choices"": [""rust"", ""scab""]}'],
        ["[1, 2]", "[3]"],
        ["rust", "[rust, scab]"],
        ["('rust',)", "('rust', 'scab')"],
        ["rust", "{rust,scab}"],
        ["rust", "scab", "rust and scab"],
        ["rust", "scab", "rust:scab"],
        ["clear wood", "clear wood road", "haze wood", "haze wood road", "clear wood lake", "haze wood lake"],
    ],
)
def test_several_labels_in_a_cell(table, cells):
    with pytest.raises(DatasetError, match="an image has one label"):
        table(listing(cells))
    assert len(set(labels(table(listing(cells), whole_labels=True)))) == len(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["dog", "hot dog"],
        ["ski", "mask", "ski mask", "sea lion", "tiger shark"],
        ["tench, Tinca tinca", "maillot", "maillot, tank suit"],
        ["T-shirt/top", "Shirt", "salt & pepper"],
        ["red apple", "green apple", "red pepper", "green pepper"],
        ["grade 1", "grade 2"],
        ["0", "0,33", "1"],
        ["Aves;Pica", "Aves;Corvus", "Plantae;Acer"],
        ["[blank]", "C++"],
        ["cheese", "macaroni and cheese", "crane (bird, wading)"],
    ],
)
def test_names_stay_one_class(table, cells):
    assert labels(table(listing(cells))) == cells
    assert labels(table("".join(f"{n}.jpg {cell}\n" for n, cell in enumerate(cells)))) == cells


def test_real_class_names_stay_one_class(real_data, tmp_path):
    lines = (real_data("imagenet-lt-lists") / "ImageNet_LT_test.txt").read_text().splitlines()
    imagenet = sorted({default_text(line.split("/")[1]) for line in lines})
    grocery = [
        folder.name for folder in (real_data("photo-sets-grocery") / "photo-sets/grocery/train").iterdir()
    ]
    files(tmp_path, ["0.jpg"])
    for names in (imagenet, grocery):
        assert labels(read(write(tmp_path / "labels.csv", listing(names).encode()))) == names


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("/data/upload/1/77aa01de-caf%C3%A9.jpg", "café.jpg"),
        ("/data/upload/1/77aa01de-caf%C3%A9.jpg", "images/77aa01de-café.jpg"),
        ("/data/upload/1/77aa01de-my_photo_1.jpg", "my photo (1).jpg"),
        ("http://localhost:8080/data/upload/12/77aa01de-b.jpg", "images/b.jpg"),
        ("/data/local-files/?d=pets/my%20dog.jpg", "pets/my dog.jpg"),
        ("s3://bucket/pets/b.jpg", "b.jpg"),
    ],
)
def test_label_studio(tmp_path, address, name):
    files(tmp_path, ["a.jpg", name, "c.jpg"])
    text = "annotation_id,annotator,created_at,id,image,lead_time,animal\n"
    text += f"1,1,2026-01-02,1,/data/upload/1/3fa9c1de-a.jpg,2.5,cat\n2,1,2026-01-03,2,{address},3.5,dog\n"
    text += f"3,2,2026-01-04,2,{address},1.5,dog\n,,,3,/data/upload/1/88aa01de-c.jpg,,\n"
    source = read(write(tmp_path / "export.csv", text.encode()))
    assert [(one.origin, one.label, one.size > 0) for one in source.splits["train"]] == [
        ("a.jpg", "cat", True),
        (name, "dog", True),
    ]
    assert "Left out 1 row with no label" in said(source)
    assert not source.unusable["train"]


def test_roboflow_has_a_table_in_each_split(tmp_path):
    for split in ("train", "valid"):
        files(tmp_path / split, ["0.jpg", "1.jpg"])
        write(tmp_path / split / "_classes.csv", b"filename, cat, dog\n0.jpg, 1, 0\n1.jpg, 0, 1\n")
    source = read(tmp_path)
    assert classes(source) == {"train": "cat dog", "val": "cat dog"}
    assert [sample.file for sample in source.splits["val"]] == [f"{tmp_path}/valid/{n}.jpg" for n in (0, 1)]
    assert classes(read(tmp_path / "valid/_classes.csv")) == {"val": "cat dog"}


def test_a_table_beside_unlabelled_folders_is_named(tmp_path):
    write(files(tmp_path, ["train/0.jpg", "test/0.jpg"]) / "train.csv", b"")
    write(tmp_path / "sample_submission.csv", b"")
    with pytest.raises(DatasetError, match=r"--list .*/train\.csv"):
        read(tmp_path)


def test_exclude_settles_which_file_an_id_means(table, tmp_path):
    files(tmp_path, ["0.png", "1.png"], mask)
    with pytest.raises(DatasetError, match=r"could be .*--exclude"):
        table("id,label / 0,cat / 1,dog")
    source = table("id,label / 0,cat / 1,dog", exclude=["*.png"])
    assert [sample.read() for sample in source.splits["train"]] == [photo("jpg")] * 2
    assert "matches no file" not in said(source)


def test_groups_in_a_column(table):
    text = "file,label,Patient ID / 0.jpg,cat,7 / 1.jpg,dog,7 / 2.jpg,dog,8 / 3.jpg,cat,"
    assert "--group-column 'Patient ID'" in said(table(text))
    assert [one.group for one in table(text, group_column="patient_id").splits["train"]] == [
        "7",
        "7",
        "8",
        "",
    ]
    with pytest.raises(DatasetError, match="--group-column: label, Patient ID"):
        table(text, group_column="doctor")


def test_parquet_takes_the_same_options(tmp_path):
    features = {"info": {"features": {"label": {"names": ["ant", "bee", "cat"]}}}}
    images = [{"bytes": photo("png"), "path": f"p{n // 2}_{n}.png"} for n in range(4)]
    for split, numbers in (("train", [0, 1, 2, 0]), ("test", [-1] * 4)):
        stored = pa.table({"image": images, "label": numbers, "patient_id": [7, 7, 8, None]})
        stored = stored.replace_schema_metadata({"huggingface": json.dumps(features)})
        pq.write_table(stored, tmp_path / f"{split}.parquet")
    pq.write_table(
        pa.table({"image": images, "labels": [[0, 1]] * 4, "n": range(4)}), tmp_path / ".lists.parquet"
    )

    def parquet(source=tmp_path, **options):
        with (tmp_path / "spool").open("wb") as spool:
            return read_source(source, spool, SourceOptions(**options))

    assert "--group-column 'patient_id'" in said(parquet())
    assert "Left out the split 'test'" in said(parquet())
    assert labels(parquet(drop_labels=["bee"], exclude=["*_3.png"])) == ["0", "2"]
    assert [one.group for one in parquet(group_column="patient_id").splits["train"]] == ["7", "7", "8", ""]
    assert [one.group for one in parquet(group_pattern=r"p\d").splits["train"]] == ["p0", "p0", "p1", "p1"]
    with pytest.raises(DatasetError, match="an image has one label"):
        parquet(tmp_path / ".lists.parquet")


def class_names(tmp_path, text):
    return read_class_names(write(tmp_path / "names.csv", text.replace(" / ", "\n").encode()), ["0", "1"], [])


@pytest.mark.parametrize(
    "text",
    [
        "id,supercategory,name / 0,fruit,apple / 1,mammal,bear",
        "name,supercategory,id / apple,fruit,0 / bear,mammal,1",
        "Class ID;Type;Class Name / 0;fruit;apple / 1;mammal;bear",
        "id,parent,category / 0,fruit,apple / 1,mammal,bear",
        ",label,name / 0,1,bear / 1,0,apple",
        "parent_id,id,name / 1,0,apple / 0,1,bear",
        "id supercategory name / 0 fruit apple / 1 mammal bear",
        "id  kind     name / 0   fruit    apple / 1   big cat  bear",
        "0,n07739125,apple / 1,n02131653,bear",
        "0 n07739125 apple / 1 n02131653 bear",
        "n07739125 0 apple / n02131653 1 bear",
        "0,apple,Malus / 1,bear",
        "apple,0 / bear,1",
        "0: apple / 1: bear",
    ],
)
def test_class_names_go_by_the_headings(tmp_path, text):
    assert class_names(tmp_path, text) == {"0": "apple", "1": "bear"}


@pytest.mark.parametrize(
    "text",
    [
        "0,fruit,apple / 1,mammal,bear",
        "id,category,item / 0,fruit,apple / 1,mammal,bear",
        "id,category_name,species / 0,fruit,apple / 1,mammal,bear",
        "id,latin_name,common_name / 0,Malus,apple / 1,Ursus,bear",
    ],
)
def test_class_names_ask_where_the_headings_leave_doubt(tmp_path, text):
    with pytest.raises(DatasetError, match=r"Which column.*'apple'"):
        class_names(tmp_path, text)


def test_an_export_in_another_format_is_refused_with_the_remedy(tmp_path):
    export = write(tmp_path / "export.json", b'[\n {\n  "image": "0.jpg",\n  "choice": "cat"\n }\n]\n')
    with pytest.raises(DatasetError, match=r"Export .*export\.json as CSV"):
        read(export)
