"""The examples in docs/library.md, run as they are written but for a smaller text encoder."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from tdma_scale import TextAugment
from tests.training import TINY_BERT, finish, start, torchrun

PAGE = (Path(__file__).parents[1] / "docs/library.md").read_text(encoding="utf-8")
FIT, LOOP, DDP, TRAINER = re.findall(
    r"```python\n(.*?)```", PAGE.replace('"clip"', repr(TINY_BERT)), re.DOTALL
)


@pytest.mark.parametrize("example", [LOOP, TRAINER], ids=["loop", "trainer"])
def test_an_example_trains_the_projection(example, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made, plain = [], TextAugment.__init__

    def remembering(self, *arguments, **options):
        plain(self, *arguments, **options)
        made.append((self, self.projection.detach().clone()))

    monkeypatch.setattr(TextAugment, "__init__", remembering)
    names = {"dataset": digits}
    exec(example, names)
    ((augment, before),) = made
    assert 0 < float(names["loss"]) < 5
    assert not torch.equal(augment.projection.cpu(), before)


def test_fit_and_predict_print_what_the_page_says(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(
        FIT.replace('"report": False', '"report": False, "stages.representation.epochs": 1'),
        {"dataset": digits},
    )
    assert capsys.readouterr().out.splitlines()[-2:] == re.findall(r"  # (.*)", FIT)


def test_the_ddp_example_keeps_ranks_together_on_different_samples(digits, tmp_path):
    # Tracing is what our code can break. Generating code for the trace would take minutes.
    example = DDP.replace("torch.compile(net)", "torch.compile(net, backend='aot_eager')")
    ending = """
seen = torch.cat([labels for _, labels in loader]).bincount(minlength=10)
torch.save([net.module.augment.projection, seen, loader.class_counts], f"{torch.distributed.get_rank()}.pt")
torch.distributed.destroy_process_group()
"""
    (tmp_path / "example.py").write_text(f"dataset = {str(digits)!r}\n{example}{ending}")
    finish(start(*torchrun(2), "example.py", cwd=tmp_path))
    (one, seen, counts), (other, seen_too, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(one, other)
    assert (seen + seen_too).tolist() == counts


def test_the_module_draws_afresh_and_adds_nothing_in_eval_mode():
    augment, features, labels = (
        TextAugment(torch.randn(3, 9, 5), 4, draws=6),
        torch.randn(2, 4),
        torch.tensor([2, 0]),
    )
    assert augment(features, labels).shape == (2, 6, 4)
    assert not torch.equal(augment(features, labels), augment(features, labels))
    assert list(augment.state_dict()) == ["projection"]
    assert torch.equal(augment.eval()(features, labels), features[:, None].expand(2, 6, 4))


def test_a_head_that_is_not_linear_sees_every_augmented_feature():
    bank, head, features, labels = (
        torch.randn(3, 9, 5),
        nn.Linear(4, 3),
        torch.randn(2, 4),
        torch.tensor([2, 0]),
    )
    folded, direct = (
        TextAugment(bank, 4, seed=1).loss(features, labels, one) for one in (head, nn.Sequential(head))
    )
    torch.testing.assert_close(folded, direct)
