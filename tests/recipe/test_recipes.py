import re

import pytest

from tdma_scale.errors import UserError
from tdma_scale.recipe.files import BUNDLED, bundled_files
from tdma_scale.recipe.loading import load_recipe, settings
from tdma_scale.recipe.schema import Recipe, Stage
from tdma_scale.recipe.sweeps import load_sweep
from tests.manual import DOCS

CLEAN = "base: imagenet_lt_crt.yaml\noutput: runs/café\nstages:\n  crt: {lr: 0.001, epochs: 3}\n"


@pytest.mark.parametrize("name", [name for name in bundled_files() if not name.startswith("launch/")])
def test_bundled_files_load(name):
    if name.startswith("sweeps/"):
        cells = load_sweep(f"recipes/{name}").cells
        assert len({cell.row for cell in cells}) > 1
    else:
        assert load_recipe(f"recipes/{name}", ["data.root=somewhere"]).stages
    assert (BUNDLED / name).read_text().startswith("# ")


def test_the_papers_protocols():
    imagenet, cifar = load_recipe("imagenet_lt_crt"), load_recipe("cifar100_lt").stages["representation"]
    first, second = imagenet.stages["representation"], imagenet.stages["crt"]
    assert (imagenet.model.backbone, first.epochs, first.batch_size, first.lr) == (
        "resnext50_32x4d",
        90,
        512,
        0.2,
    )
    assert (second.train, second.sampler, second.epochs, second.augment) == (
        "classifier",
        "class_balanced",
        10,
        "text",
    )
    assert (cifar.epochs, cifar.batch_size, cifar.lr, cifar.weight_decay) == (200, 100, 0.2, 1e-4)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.001", "1e-3").encode(),
        b"---\n# mine\n\n" + CLEAN.replace("\n", "  \n\n").encode().rstrip(),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "clean.yaml").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert load_recipe(tmp_path / "saved.yaml") == load_recipe(tmp_path / "clean.yaml")
    assert load_recipe(tmp_path / "saved.yaml").stages["crt"].lr == 0.001


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.crt.epoch=3", r"Unknown key stages.crt.epoch. The nearest is stages.crt.epochs"),
        ("image_size=3", "nearest is data.image_size"),
        ("stages.crt.lr=fast", "stages.crt.lr.*fast"),
        ("stages.crt.epochs=1.5", "stages.crt.epochs"),
        ("stages.crt.sampler=balanced", "stages.crt.sampler.*class_balanced"),
        ("stages.crt.lr=-1", "stages.crt.lr must be 0 or more"),
        ("stages.ctr.lr=0.1", r"no stage 'ctr'.*crt"),
        ("stages.representation.augment=borrowed", "frozen backbone"),
        ("tracking=tensorbored", "tensorboard"),
        ("seed", "key=value"),
        ("stages.representation=null", "untrained backbone"),
        ("stages.crt.milestones.0=0.3", "is a list"),
        ("stages.crt.lr=???", r"stages.crt.lr is \?\?\?"),
        (f"stages.{'é' * 101}.train=all", "Keep it to 200 bytes"),
        ("data.root=user:hunter2@host/ds", "^(?!.*hunter2)"),
        ("stages.crt.images.cutout=abc", "stages.crt.images.cutout"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("imagenet_lt_crt", [override])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("{represenation: {epochs: 1}}", "Did you mean representation"),
        ("{represenation: {train: all}}", "Did you mean representation"),
        ("{CRT: {train: classifier}}", "Did you mean crt"),
        ("{represenation: null}", "Did you mean representation"),
        ("{extra: {epochs: 1}}", "set stages.extra.train too"),
        ("{extra: {}}", "set stages.extra.train too"),
        ("\n  crt:\n", "stages.crt is empty"),
        ("\n  crt:\n    epochs: ???\n", r"stages.crt.epochs is \?\?\?"),
    ],
)
def test_a_file_cannot_add_or_drop_a_stage_by_mistake(tmp_path, stages, message):
    (tmp_path / "mine.yaml").write_text(f"base: imagenet_lt_crt.yaml\nstages: {stages}")
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "mine.yaml")


def test_a_stage_needs_a_key_and_may_be_named_after_another(tmp_path):
    (tmp_path / "bare.yaml").write_text("data: {root: somewhere}\nstages: {first: {}}")
    with pytest.raises(UserError, match=r"stages.first is empty"):
        load_recipe(tmp_path / "bare.yaml")
    names = ["crt2", "crt_text", "representation-b", "lws"]
    recipe = load_recipe("imagenet_lt_crt", {f"stages.{name}.train": "classifier" for name in names})
    assert list(recipe.stages) == ["representation", "crt", *names]


def test_a_key_given_twice_is_refused(tmp_path):
    (tmp_path / "twice.yaml").write_text(CLEAN + "output: other\n", encoding="utf-8")
    with pytest.raises(UserError, match=r"line 5.*duplicate key output"):
        load_recipe(tmp_path / "twice.yaml")


def test_the_manual_has_every_key():
    manual = "".join((DOCS / page).read_text(encoding="utf-8") for page in ("recipes.md", "images.md"))
    documented = set(re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\|[^|]*", manual, re.MULTILINE))))
    keys = {key.removeprefix("stages.s.") for key, _, _ in settings(Recipe(stages={"s": Stage()}))}
    assert keys - documented == set()
