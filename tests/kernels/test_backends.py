"""Which route runs where, and what is said when Triton cannot."""

import sysconfig
from types import SimpleNamespace

import pytest
import torch
import triton
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tdma_scale import TextAugment, augment_features
from tdma_scale.kernels import op


@pytest.fixture(autouse=True)
def nothing_remembered():
    for cached in (op.triton_obstacle, op._say_once):
        cached.cache_clear()
    yield
    op.triton_obstacle.cache_clear()


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install gcc" in op.triton_obstacle()


def test_missing_headers_are_named_without_the_compilers_noise(monkeypatch, tmp_path, capfd):
    assert op.triton_obstacle() is None
    op.triton_obstacle.cache_clear()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "python3-dev" in op.triton_obstacle()
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU driver")
def test_a_driver_that_triton_cannot_load_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(triton.runtime, "driver", type(triton.runtime.driver)())
    assert "could not start" in op.triton_obstacle()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("compiler", "capability", "chosen", "remarks"),
    [("cc", 9, True, 0), ("absent", 9, False, 1), ("cc", 7, False, 0)],
)
def test_auto_on_a_gpu(compiler, capability, chosen, remarks, compiled, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    op.triton_obstacle()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (capability, 0))
    rows = SimpleNamespace(device=torch.device("cuda", 0), dtype=torch.float32)

    def choose(bank):
        return bank + op.uses_triton("auto", rows, bank)

    torch.compiler.reset()
    choose = torch.compile(choose, fullgraph=True, backend="eager") if compiled else choose
    assert [choose(torch.zeros(size)).all().item() for size in (1, 2)] == [chosen] * 2
    assert caplog.text.count("Triton needs a C compiler") == remarks


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are not interpreted here")
def test_auto_on_a_cpu_launches_the_kernels_only_in_the_interpreter(monkeypatch):
    from tdma_scale.kernels.gpu.augment import _augment_kernel

    launches = []
    monkeypatch.setattr(_augment_kernel, "pre_run_hooks", [lambda *_, **__: launches.append(1)])
    inputs = torch.zeros(1, 4), torch.tensor([0]), nn.Linear(4, 2)
    TextAugment(torch.zeros(2, 3, 4), 4, draws=2).loss(*inputs)
    monkeypatch.delenv("TRITON_INTERPRET")
    TextAugment(torch.zeros(2, 3, 4), 4, draws=2).loss(*inputs)
    assert launches == [1]


def test_asking_for_triton_where_it_cannot_run_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    inputs = torch.zeros(1, 4), torch.tensor([0]), torch.zeros(1, 3, 4), None, torch.tensor(0)
    with pytest.raises(ValueError, match="needs a CUDA GPU, or a CPU with TRITON_INTERPRET=1"):
        augment_features(*inputs, backend="triton")


def test_a_macs_gpu_takes_the_reference_route_which_holds_no_float64(monkeypatch):
    rows = SimpleNamespace(device=torch.device("mps"), dtype=torch.float32)
    assert not op.uses_triton("auto", rows, torch.zeros(1))
    augment, head, seen = TextAugment(torch.zeros(3, 4, 5), 6, seed=0), nn.Linear(6, 3), set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **(options or {}))
            seen.add((operator.namespace, operator.name(), getattr(result, "dtype", None)))
            return result

    # Meta tensors stand in: they too are neither a CPU's nor CUDA's.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    features, labels = torch.zeros(2, 6, device="meta"), torch.zeros(2, dtype=torch.int64, device="meta")
    with Watching():
        augment.to("meta").loss(features, labels, head.to("meta")).backward()
    assert {name for space, name, _ in seen if space == "tdma_scale"} == {"tdma_scale::draw"}
    assert torch.float64 not in {dtype for *_, dtype in seen}
    assert augment.projection.grad is not None
