"""Inputs for the kernels, and the paper's formula on them in float64."""

import pytest
import torch

from tdma_scale import augment_features
from tdma_scale.kernels.draws import Sampling, draw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
needs_memory = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_properties(0).total_memory < 12e9, reason="needs a larger GPU"
)


def assert_close(ours, exact, dtype):
    """Within a few roundings of the largest value. One wrong draw is off by about that value itself."""
    roundings = 64 if dtype == torch.float32 else 3
    tolerance = roundings * torch.finfo(dtype).eps * float(exact.detach().abs().max())
    torch.testing.assert_close(ours.double(), exact, atol=tolerance, rtol=0)


class Case:
    def __init__(self, batch, draws, width, text_dim, dtype, classes=5):
        torch.manual_seed(batch)
        self.draws, self.seed = draws, torch.tensor(2**35 + batch, device=DEVICE)
        self.bank = torch.randn(classes, 11, text_dim or width, device=DEVICE).to(dtype)
        self.labels = torch.randint(classes, (batch,), device=DEVICE)
        self.positions = torch.arange(batch, device=DEVICE) * 3 + 2**33
        self.leaves = [torch.randn(batch, width, device=DEVICE).to(dtype).requires_grad_()]
        if text_dim:
            projection = torch.randn(width, text_dim, device=DEVICE) / text_dim**0.5
            self.leaves.append(projection.to(dtype).requires_grad_())
        self.exact = [leaf.detach().double().requires_grad_() for leaf in self.leaves]

    @property
    def sampling(self):
        return Sampling(self.labels, self.bank, self.seed, self.positions, self.draws, 1.0)

    def augment(self, backend):
        features, projection = (*self.leaves, None)[:2]
        arguments = features, self.labels, self.bank, projection, self.seed, self.draws, backend
        return augment_features(*arguments, positions=self.positions)

    def formula(self):
        variants, alpha = draw(self.seed, self.positions, self.bank.shape[1], self.draws)
        delta = self.bank[self.labels[:, None], variants].double()
        if len(self.exact) == 2:
            delta = torch.einsum("ft,bdt->bdf", self.exact[1], delta)
        return self.exact[0][:, None] + alpha.double()[..., None] * delta
