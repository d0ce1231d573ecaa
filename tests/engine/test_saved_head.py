"""A saved head has the scale that its loss trained, and knows which prior it still holds."""

import pytest
import torch
from safetensors.torch import load_file

from tdma_scale import load_model, make_loader
from tdma_scale.data.transforms import ImageAugment


def train(runs, **stage):
    stage = {"epochs": 5, "lr": 0.01, "augment": "none"} | stage
    runs.train("run", {"stages": {"representation": stage, "crt": None}})
    return runs.folder / "run/representation"


@pytest.mark.parametrize(
    ("stage", "beta", "adjusted"),
    [
        ({"loss": "class_balanced"}, 0.9999, 0),
        ({"loss": "class_balanced", "loss_options": {"beta": 0.9}, "logit_adjustment": 0.5}, 0.9, 0.5),
        ({"loss": "ldam"}, 0.9999, 0),
        ({"loss": "ldam", "epochs": 4}, 0, 0),  # its last epoch begins before the re-weighting does
    ],
)
def test_a_loss_that_weighs_classes_has_taken_that_much_of_the_prior(runs, stage, beta, adjusted):
    folder = train(runs, **stage)
    counts = torch.tensor(load_model(folder).config.train_counts, dtype=torch.float64)
    weighted = counts / (1 - beta**counts)
    wanted = (weighted / weighted.mean()).log() - adjusted * (counts / counts.mean()).log()
    torch.testing.assert_close(load_file(folder / "training.safetensors")["log_prior"], wanted.float())


def test_ldams_saved_logits_are_its_scale_times_the_cosine(runs):
    model = load_model(train(runs, loss="ldam", loss_options={"scale": 11}))
    ((images, _),) = make_loader(runs.dataset, "train", 405, 16, augment=ImageAugment("none", flip=False))
    length = model.eval().backbone(images).norm(dim=1).mean()
    torch.testing.assert_close(
        length * model.head.weight.norm(dim=1), torch.full((10,), 11.0), atol=0, rtol=1e-3
    )
    assert not model.head.bias.any()


def test_ldam_takes_logit_adjustment(runs):
    losses = []
    for name, adjusted in (("plain", 0), ("adjusted", 1)):
        stage = {"loss": "ldam", "loss_options": {"scale": 0}, "logit_adjustment": adjusted, "lr": 0.0}
        runs.train(
            name, {"stages": {"representation": stage | {"epochs": 1}, "crt": None}, "log_every": 1000}
        )
        losses += [line["loss"] for line in runs.log(name)]
    counts = torch.tensor(load_model(runs.folder / "plain/representation").config.train_counts)
    entropy = torch.distributions.Categorical(counts / counts.sum()).entropy()
    assert losses == pytest.approx([torch.tensor(10).log().item(), entropy.item()], rel=1e-4)
