"""Methods from a file outside the checkout."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from tdma_scale import fit, load_model, register
from tdma_scale.distributed.stopping import Stopped
from tdma_scale.errors import UserError
from tdma_scale.plugins.files import load_plugins
from tdma_scale.recipe.loading import load_recipe
from tdma_scale.report.gathering import write_report
from tests.training import BIN, stop_after

FIRST = {
    "epochs": 3,
    "loss": "centred",
    "loss_options": {"pull": 0.3},
    "sampler": "power",
    "augment": "axes",
    "optimizer": "plain_rmsprop",
    "optimizer_options": {"alpha": 0.9},
    "lr": 0.002,
    "hooks": ["max_norm", "doubling"],
    "hook_options": {"max_norm": {"limit": 0.4}},
}
ALL_KINDS = {
    "plugins": ["mine.py"],
    "model": {"backbone": "perceptron", "options": {"width": 23}},
    "stages": {
        "representation": FIRST,
        "crt": {"train": "biases", "augment": "dropped", "loss": "remembering", "mix": "mixup", "ema": 0.8},
        "last": {"train": "halved"},
    },
}


@pytest.fixture
def mine(tmp_path):
    return Path(shutil.copy(Path(__file__).with_name("outside.py"), tmp_path / "mine.py"))


def test_every_kind_trains_logs_its_terms_and_resumes_exactly(runs, mine, monkeypatch):
    results = fit(runs.recipe("whole", ALL_KINDS))
    assert results == runs.results("whole")
    assert results["stages"]["representation"]["all"] > 20  # of ten classes, under a hard limit on the head
    first, *_, last = (line for line in runs.log("whole") if line["stage"] == "representation")
    assert first["pull"] == 0 < last["pull"]
    assert last["clean_loss"] == pytest.approx(last["fit"] + last["pull"])
    before, after, halved = (runs.weights("whole", stage) for stage in ALL_KINDS["stages"])
    assert before["head.weight"].norm(dim=1).max() == pytest.approx(0.4)
    assert torch.equal(before["backbone.1.weight"], after["backbone.1.weight"])
    assert not torch.equal(before["backbone.1.bias"], after["backbone.1.bias"])
    assert torch.equal(halved["head.weight"], after["head.weight"] / 2)
    for steps in (12, 17, 11, 8):  # at an epoch's end, inside an epoch, in the second stage, and at its end
        stop_after(monkeypatch, steps)
        with pytest.raises(Stopped):
            runs.train("stopped", ALL_KINDS)
    runs.train("stopped", ALL_KINDS)
    runs.assert_same_weights("whole", "stopped", ALL_KINDS["stages"])


def test_a_bank_goes_through_the_fused_loss(runs, mine, monkeypatch):
    from tdma_scale.model.augment import TextAugment

    monkeypatch.delattr(TextAugment, "augmented_features")
    stage = {"augment": "axes", "augment_options": {"length": 30}, "max_steps": 1}
    runs.train("run", {"plugins": "mine.py", "stages": {"representation": stage, "crt": None}})
    (line,) = runs.log("run")
    assert line["augmented_loss"] > line["clean_loss"] + 0.3


def test_a_changed_plugin_or_helper_of_it_is_another_input(runs, mine):
    helper = mine.with_name("my_helper.py")
    helper.write_text("SCALE = 1\n")
    mine.write_text("from my_helper import SCALE\n" + mine.read_text())
    settings = {"plugins": ["mine.py"], "stages": {"crt": {"loss": "centred"}}}
    runs.train("run", settings)
    for file in (mine, helper):
        text = file.read_text()
        file.write_text(text + "SCALE = 2\n")
        with pytest.raises(
            UserError, match=r"(?s)stage crt.*the source of the plug-in centred is not the same"
        ):
            runs.train("run", settings)
        file.write_text(text)
        runs.train("run", settings)


def test_nothing_stored_needs_or_runs_a_plugin_unless_it_is_the_backbone(runs, mine):
    short = {"representation": FIRST | {"max_steps": 1}, "crt": None}
    runs.train("loss", {"plugins": ["mine.py"], "stages": short})
    runs.train("backbone", ALL_KINDS | {"stages": short})
    source = mine.read_text()
    mine.write_text("raise SystemExit('a stored plug-in ran')")
    load_plugins([])
    assert load_model(runs.folder / "loss/representation")(torch.zeros(1, 3, 16, 16)).shape == (1, 10)
    write_report([runs.folder / "loss"], runs.folder / "page.html")
    with pytest.raises(UserError, match="perceptron, is a plug-in"):
        load_model(runs.folder / "backbone/representation")
    mine.write_text(source)
    command = [
        BIN / "tdma-scale",
        "evaluate",
        runs.folder / "backbone/representation",
        runs.dataset,
        "--json",
    ]
    scores = json.loads(subprocess.run([*command, "--plugin", mine], capture_output=True, check=True).stdout)
    assert scores["all"] == runs.results("backbone")["stages"]["representation"]["all"]


def test_a_loss_from_a_notebook_cell_trains_and_may_be_defined_again(runs):
    cell = """
@register.loss("scaled")
class Scaled(nn.Module):
    def forward(self, logits, labels):
        return {} * nn.functional.cross_entropy(logits, labels, reduction="none")
"""
    recipe = runs.recipe(
        "run", {"stages": {"crt": None, "representation": {"max_steps": 1, "augment": "none"}}}
    )
    state = torch.get_rng_state()
    for factor in (1, 3):
        exec(cell.format(factor), {"register": register, "nn": nn})
        with torch.no_grad():
            fit(recipe, {"stages.representation.loss": "scaled", "output": runs.folder / str(factor)})
    assert torch.equal(state, torch.get_rng_state())
    assert runs.log("3")[0]["loss"] == pytest.approx(3 * runs.log("1")[0]["loss"])
    with pytest.raises(UserError, match="source of the plug-in scaled"):
        fit(recipe, {"stages.representation.loss": "scaled", "output": runs.folder / "1"})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss=centerd", "no loss 'centerd'. Nearest: centred"),
        ("loss=centred loss_options.pul=1", r"loss_options.pul: centred has no such option. Nearest: pull"),
        ("loss=centred loss_options.pull=much", "takes a value such as 0.1"),
        ("loss=centred loss_options.feature_dim=3", "the trainer sets it"),
        ("loss=centred smoothing=0.1", "has no smoothing"),
        ("loss_options.gamma=1", "cross_entropy has no such option"),
        ("optimizer=adamww", "Nearest: adamw"),
        ("optimizer=adamw optimizer_options.epsilon=1", "Nearest: eps"),
        ("hooks=[maxnorm]", "Nearest: max_norm"),
        ("hook_options.max_norm.limit=1", "one of the stage's hooks"),
        ("train=bias", "Nearest: biases"),
    ],
)
def test_a_misspelling_is_refused_with_the_near_matches(mine, override, message):
    with pytest.raises(UserError, match=message):
        load_recipe(
            "imagenet_lt_crt", [f"plugins=[{mine}]", *(f"stages.crt.{one}" for one in override.split())]
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "SyntaxError"),
        ("\nimport no_such_thing", "line 2 failed: ModuleNotFoundError"),
        ("from tdma_scale import register\nregister.loss(object)", "Give the loss a name"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, source, message):
    (tmp_path / "faulty.py").write_text(source)
    with pytest.raises(UserError, match=message):
        load_plugins([tmp_path / "faulty.py"])


def test_a_loss_that_gives_a_mean_is_told_so(runs):
    register.loss("averaged")(
        type("Averaged", (nn.Module,), {"forward": lambda _, logits, labels: logits.mean()})
    )
    with pytest.raises(UserError, match="one value for each of 36 rows"):
        runs.train("run", {"stages": {"representation": {"loss": "averaged"}}})


def test_hooks_are_called_in_order_and_ema_is_the_weighted_mean_of_the_steps(runs):
    calls, biases = [], []

    class Watching:
        def __init__(self):
            for span in ("stage", "epoch", "step"):
                for edge in ("start", "end"):
                    setattr(
                        self, f"on_{span}_{edge}", lambda event, name=f"{span} {edge}": self.note(name, event)
                    )

        def note(self, name, event):
            calls.append(f"{name} {event.step}")
            biases.extend([event.head.bias.clone()] * (name == "step end"))

    register.hook("watching")(Watching)
    stage = {"batch_size": 203, "max_steps": 3, "hooks": ["watching"], "ema": 0.5}
    runs.train("run", {"stages": {"representation": stage, "crt": None}})
    assert ", ".join(calls) == (
        "stage start 0, epoch start 0, step start 0, step end 1, step start 1, step end 2, epoch end 2, "
        "epoch start 2, step start 2, step end 3, epoch end 3, stage end 3"
    )
    wanted = (biases[0] + 2 * biases[1] + 4 * biases[2]) / 7
    torch.testing.assert_close(runs.weights("run", "representation")["head.bias"], wanted)


def test_a_plugin_takes_a_built_in_name_only_in_recipes_that_name_its_file(runs, mine):
    mine.write_text(mine.read_text().replace('"centred"', '"cross_entropy"'))
    short = {"stages": {"representation": {"max_steps": 1, "augment": "none"}, "crt": None}}
    runs.train("with", short, {"plugins": "mine.py"})
    runs.train("without", short)
    assert ["pull" in runs.log(name)[0] for name in ("with", "without")] == [True, False]
    for name, plugins in (("with", None), ("without", "mine.py")):
        with pytest.raises(UserError, match="the choice of plug-ins in stage representation"):
            runs.train(name, short, {"plugins": plugins})


def test_another_runs_plugin_backbone_counts_by_its_source(runs, mine):
    short = {"plugins": "mine.py", "stages": {"representation": {"max_steps": 1}, "crt": None}}
    runs.train("first", short, {"model": {"backbone": "perceptron"}})
    later = {"stages": {"representation": {"start": str(runs.folder / "first/representation")}}}
    runs.train("second", short, later)
    mine.write_text(mine.read_text().replace("Tanh", "ReLU"))
    with pytest.raises(UserError, match="the source of the plug-in perceptron"):
        runs.train("second", short, later)


def test_an_optimizer_that_wraps_another_takes_the_steps(runs):
    steps = []

    @register.optimizer("wrapping")
    class Wrapping(torch.optim.SGD):
        def __init__(self, params, lr, nesterov):
            super().__init__(params, lr)
            self.optimizer = torch.optim.SGD(self.param_groups, lr)

        def step(self, closure=None):
            steps.append(self.optimizer.step())

    runs.train("run", {"stages": {"representation": {"optimizer": "wrapping", "max_steps": 5}, "crt": None}})
    assert len(steps) == 3 + 5  # the first three are its trial
