"""Priors, operating points, novelty and `audit`, through the commands, on a probe of handwritten digits."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from tdma_scale import fit, load_model
from tdma_scale.errors import UserError
from tdma_scale.inference.deciding import class_shares
from tests.inference.models import call
from tests.training import TINY_BERT

COUNTS = {"zero": 140, "=one": 70, "unknown": 40, "a,b": 21}
PLANTED = "train/unknown/planted 10.00\u202fAM.png"
NET = {"backbone": "convnet", "pretrained": False, "options": {"widths": [31, 97], "pools": 1}}
SETTINGS = {"model": NET, "data.image_size": 8, "report": False}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("deciding"), load_digits()

    def save(row, name):
        (folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[row] * 15).astype("uint8")).save(folder / "photos" / name)

    for digit, (name, count) in zip((0, 1, 8, 3), COUNTS.items(), strict=True):
        rows = np.flatnonzero(digits.target == digit)
        for split, chosen in (("train", rows[:count]), ("test", rows[-25:])):
            for row in chosen:
                save(row, f"{split}/{name}/{row}.png")
    save(np.flatnonzero(digits.target == 0)[145], PLANTED)
    call("shard", folder / "photos", folder / "data", "--workers", 1)
    fit("finetune", SETTINGS | {"data.root": str(folder / "data"), "output": str(folder / "run")})
    return folder


@pytest.fixture
def ask(place, monkeypatch, capsys):
    monkeypatch.chdir(place)

    def printed(command, *words):
        capsys.readouterr()
        call(command, "run/head", "photos/test" if command == "predict" else "data", *words)
        out = capsys.readouterr().out
        return (
            json.loads(out)
            if "--json" in words
            else list(csv.DictReader(out.splitlines()))
            if "--csv" in words
            else out
        )

    return printed


def test_the_prior_is_bayes_rule_in_predict_and_evaluate_alike(ask):
    plain, shifted = (ask("predict", "--json", "--top", 4, *more) for more in ([], ["--prior", "training"]))
    counts = COUNTS | {"unknown": 41}
    for before, after in zip(plain, shifted, strict=True):
        odds = {
            label: score * counts[label]
            for label, score in zip(before["labels"], before["scores"], strict=True)
        }
        assert after["scores"] == pytest.approx(
            [odds[label] / sum(odds.values()) for label in after["labels"]], abs=1e-4
        )
    assert ask("predict", "--json", "--top", 4, "--prior", "balanced") == plain
    own = "--prior", "=one=99.99"
    scored = {row["path"]: row["predicted"].lstrip("'") for row in ask("evaluate", "--csv", "answers", *own)}
    assert {
        row["path"].removeprefix("photos/"): row["labels"][0] for row in ask("predict", "--json", *own)
    } == scored
    assert list(scored.values()).count("=one") > 25


def test_classes_that_a_prior_leaves_out_share_the_rest():
    assert class_shares({"b": 10}, list("abc"), [30, 5, 60]) == pytest.approx([0.3, 0.1, 0.6])
    assert class_shares({"a": 300, "b": 100}, list("ab"), [1, 1]) == pytest.approx([0.75, 0.25])


def test_answers_follow_the_operating_point_and_evaluate_gives_its_cost(ask):
    rows, costs = (ask(command, "--json", "--right", 99) for command in ("predict", "evaluate"))
    answered = [row for row in rows if row["answer"] != "unsure"]
    assert 0 < len(answered) == costs["answering"]["answered"] < 100
    assert min(row["scores"][0] for row in answered) > max(
        row["scores"][0] for row in rows if row not in answered
    )
    rows, costs = (ask(command, "--json", "--find", "unknown=97") for command in ("predict", "evaluate"))
    flagged = [Path(row["path"]).parent.name for row in rows if row["answer"] == "unknown"]
    assert len(flagged) > sum(row["labels"] == ["unknown"] for row in rows)
    found = flagged.count("unknown")
    assert costs["finding"]["unknown"] == pytest.approx(
        {"found": 4 * found, "false_alarms": (len(flagged) - found) / 0.75}, abs=1e-3
    )


def test_a_stranger_is_unknown_which_no_class_can_be_taken_for(place):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
    *known, stranger = load_model(place / "run/head").predict(
        [place / "photos/test", noise], unknown_above=0.99
    )
    assert (stranger["answer"], stranger["novelty"]) == ("(unknown)", 1)
    assert 0.35 < np.median([row["novelty"] for row in known]) < 0.8


def test_evaluate_prints_what_the_run_stored_and_tables_of_it(ask, place):
    stored = json.loads((place / "run/results.json").read_text())["stages"]["head"]
    scores, crossed = ask("evaluate", "--json"), ask("evaluate", "--json", "--cross-validate")
    assert all(scores[key] == stored[key] for key in ("balanced", "macro_f1", "ece", "intervals"))
    assert crossed["samples"] == stored["cross_validated"]["samples"] == 272
    assert crossed["balanced"] == pytest.approx(stored["cross_validated"]["balanced"], abs=4)
    rows = ask("evaluate", "--csv", "confusion")
    assert [[int(cell) for cell in list(row.values())[1:]] for row in rows] == scores["confusion"]
    assert [row["id"] for row in ask("evaluate", "--csv", "classes")] == ["'=one", "a,b", "unknown", "zero"]
    assert "the commonest class" in ask("evaluate")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--prior", "even"), "balanced, training"),
        (("--prior", "zer=5"), "Nearest: 'zero'"),
        (("--prior", "zero=100"), "leave nothing"),
        (("--prior", "zero=nan"), "above 0"),
        (("--find", "zero"), "crack=95"),
        (("--find", "zero=0.95"), "percentage from 1"),
        (("--find", "a,b=99"), "at most 95%"),
        (("--find", "zero=90", "--right", "98"), "one operating point"),
        (("--right", "0.98"), "percentage from 1"),
        (("--unknown-above", "95"), "between 0 and 1"),
    ],
)
def test_a_wish_that_cannot_be_met_is_refused(ask, words, cause):
    with pytest.raises(UserError, match=cause):
        ask("predict", *words)


@pytest.mark.parametrize("command", ["audit", "evaluate"])
def test_features_are_kept_where_the_user_says(command, ask, tmp_path, cache):
    ask(command, "--features-dir", tmp_path / "elsewhere")
    assert list((tmp_path / "elsewhere").glob("*.cached"))
    assert not (cache / "features").exists()


def test_the_audits_table_goes_back_into_shard(ask, tmp_path, capsys):
    rows = ask("audit", "--csv")
    assert list(rows[0].values())[:3] == [PLANTED, "unknown", "zero"]
    assert [row["path"] for row in ask("audit", "--json")] == [row["path"] for row in rows]
    one, other = (
        next(Path("photos/train", name).iterdir()).relative_to("photos") for name in ("=one", "zero")
    )
    table, words = (
        tmp_path / "mended.csv",
        ["shard", "photos", tmp_path / "data", "--relabel", tmp_path / "mended.csv"],
    )
    for text, cause in [
        (f"{PLANTED},nought", "none of the classes"),
        ("gone.png,zero", "source lacks"),
        (f"{PLANTED},zero\n{PLANTED},'=one", "second label"),
    ]:
        table.write_text(f"path,label\n{text}\n")
        with pytest.raises(UserError, match=cause):
            call(*words)
    table.write_text(f"path,suggested,score\n{PLANTED},zero,0.9\n")
    with pytest.raises(UserError, match="needs the headings `path` and `label`"):
        call(*words)
    table.write_text(f"\ufeffpath;label;suggested;score\r\n{PLANTED};seven;zero;0,99\r\n{one};;zero;0,6\r\n")
    (older := tmp_path / "older.csv").write_text(f"path,label\n{PLANTED},zero\n{other},'=one\n")
    call(*words[:3], "--relabel", older, *words[3:], "--add-class", "seven", "--add-class", "nine")
    assert "changed 2 labels, and left out 1 image" in "".join(capsys.readouterr())
    manifest = json.loads((tmp_path / "data/manifest.json").read_text())
    assert [name["id"] for name in manifest["classes"]][-2:] == ["seven", "nine"]
    assert manifest["splits"]["train"]["class_counts"] == [70, 21, 40, 139, 1, 0]


def test_a_model_of_version_1_has_no_novelty_and_says_what_it_cannot_do(tmp_path, capsys):
    old = shutil.copytree(Path(__file__).parents[1] / "formats/v1", tmp_path / "v1")
    model, image = load_model(old / "run/representation"), Image.new("RGB", (9, 9))
    assert model.predict(image, prior="balanced")[0]["novelty"] is None
    for wish in ({"unknown_above": 0.9}, {"right": 90}):
        with pytest.raises(UserError, match="Train it again"):
            model.predict(image, **wish)
    call("evaluate", model.folder, old / "dataset", "--split", "train")
    call("audit", model.folder, old / "dataset")
    call("export", model.folder, tmp_path / "out", "--format", "onnx")
    assert "drawn pictures only" in capsys.readouterr().err


def test_a_probe_takes_a_bank_and_refuses_the_keys_of_steps(place, tmp_path):
    def weights(name, more):
        fit("finetune", SETTINGS | {"data.root": str(place / "data"), "output": str(tmp_path / name)} | more)
        return load_model(tmp_path / name / "head").head.weight

    plain = weights("plain", {})
    assert not weights("borrowed", {"stages.head.augment": "borrowed"}).allclose(plain, atol=1e-2)
    assert weights("none", {"stages.head": {"augment": "borrowed", "strength": 0}}).allclose(plain, atol=1e-2)
    with pytest.raises(UserError, match=r"loss.*finetune_steps"):
        weights("focal", {"stages.head.loss": "focal"})


def test_of_joined_backbones_only_those_that_help_are_kept(place, tmp_path):
    blind = {"backbone": "convnet", "image_size": 1, "options": {"widths": [1, 128], "pools": 0}}
    members = [blind, {"backbone": "convnet", "options": NET["options"], "depths": [0.5]}]
    model = {"pretrained": False, "options": {"members": members}}
    places = {"data.root": str(place / "data"), "output": str(tmp_path), "text.encoder": TINY_BERT}
    scores = fit("finetune_best", SETTINGS | places | {"model": model})["stages"]["head"]
    kept = load_model(tmp_path / "head")
    assert [member.architecture["image_size"] for member in kept.backbone.members] == [8]
    call("audit", tmp_path / "head", place / "data")  # the text went with the member that is gone
    rows = kept.predict(place / "photos/test")
    assert sum(row["labels"] == [Path(row["path"]).parent.name] for row in rows) == scores["all"] > 80
    assert 0.35 < np.median([row["novelty"] for row in rows]) < 0.9  # `test` is by other writers
