"""The trainer's augmented loss, and on a GPU the kernel alone, against the formula under torch.compile.

Each is timed forward and backward, after a check that all give the same gradients from the same draws.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, one_hot

from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from tdma_scale import TextAugment
from tdma_scale.kernels.draws import MIN_ALPHA, draw

FOLDED, DIRECT = "folded formula, compiled", "direct formula, compiled"
VARIANTS = 96  # the default bank's
# NVIDIA's figures for an H100 SXM: dense bfloat16 operations, and bytes, a second.
H100_FLOPS, H100_BANDWIDTH = 989e12, 3.35e12


class Shape(NamedTuple):
    batch: int
    draws: int
    text_dim: int
    width: int
    classes: int

    def __str__(self) -> str:
        return "batch {}, {} draws, {} → {}, {} classes".format(*self)


CPU_SHAPES = [
    Shape(256, 30, 512, 2048, 1000),
    Shape(256, 1, 512, 2048, 1000),
    Shape(100, 30, 512, 512, 100),
    Shape(96, 12, 768, 1280, 365),
]
GPU_SHAPES = [Shape(512, 30, 512, 2048, 1000), Shape(512, 30, 512, 2048, 8142)]


def trainers_loss(
    augment: TextAugment, head: nn.Linear, features: Tensor, labels: Tensor, seed: Tensor
) -> Tensor:
    """The calls that a stage makes: a loss for each row, in float32, against a distribution."""
    logits, positions = head(features), torch.arange(len(labels), device=labels.device)
    distribution = one_hot(labels, head.out_features).float()
    augmented = augment.augmented_losses(
        logits, head.weight, labels, seed=seed, positions=positions, distribution=distribution
    )
    return (cross_entropy(logits, labels) + augmented.mean()) / 2


class Problem(nn.Module):
    """One batch, and the formulas as a user would write them. Each takes its draws' variants and α."""

    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        bank = torch.randn(shape.classes, VARIANTS, shape.text_dim, device=device, dtype=dtype)
        self.shape, self.augment = shape, TextAugment(bank, shape.width, shape.draws).to(dtype)
        self.head = nn.Linear(shape.width, shape.classes, device=device)
        self.features = nn.Parameter(torch.randn(shape.batch, shape.width, device=device, dtype=dtype))
        self.labels = torch.randint(shape.classes, (shape.batch,), device=device)
        self.seed, self.positions = torch.tensor(0, device=device), torch.arange(shape.batch, device=device)

    def random_draws(self) -> tuple[Tensor, Tensor]:
        size, device = self.shape[:2], self.labels.device
        return torch.randint(VARIANTS, size, device=device), torch.randn(size, device=device).clamp_min(
            MIN_ALPHA
        )

    def shifted(self, rows: Tensor, matrix: Tensor, variants: Tensor, alpha: Tensor) -> Tensor:
        deltas = self.augment.bank[self.labels[:, None], variants]
        return rows[:, None] + alpha[..., None].to(rows.dtype) * linear(deltas, matrix)

    def direct_features(self, *draws: Tensor) -> Tensor:
        return self.shifted(self.features, self.augment.projection, *draws)

    def direct_loss(self, *draws: Tensor) -> Tensor:
        return self._loss(self.head(self.features), self.head(self.direct_features(*draws)))

    def folded_loss(self, *draws: Tensor) -> Tensor:
        logits = self.head(self.features)
        return self._loss(logits, self.shifted(logits, self.head.weight @ self.augment.projection, *draws))

    def _loss(self, logits: Tensor, more: Tensor) -> Tensor:
        augmented = cross_entropy(more.flatten(0, 1), self.labels.repeat_interleave(self.shape.draws))
        return (cross_entropy(logits, self.labels) + augmented) / 2


def loss_row(shape: Shape, options: argparse.Namespace) -> Row:
    problem = Problem(shape, options.device, torch.float32)
    ours = partial(
        trainers_loss, problem.augment, problem.head, problem.features, problem.labels, problem.seed
    )
    formulas = {FOLDED: problem.folded_loss, DIRECT: problem.direct_loss}
    return _compare(f"augmented loss, {shape}", problem, ours, formulas, list(problem.parameters()), options)


def features_row(shape: Shape, options: argparse.Namespace) -> Row:
    on_gpu = options.device.type == "cuda"
    problem = Problem(shape, options.device, torch.bfloat16 if on_gpu else torch.float32)
    keys = {"seed": problem.seed, "positions": problem.positions}
    ours = partial(problem.augment.augmented_features, problem.features, problem.labels, **keys)
    leaves = [problem.features, *problem.augment.parameters()]
    row = _compare(
        f"augmented features, {shape}", problem, ours, {DIRECT: problem.direct_features}, leaves, options
    )
    if on_gpu and "H100" in torch.cuda.get_device_name(options.device):
        row.notes["times the roofline"] = row.median(OURS) / _roofline_seconds(shape)
    return row


def _compare(
    work: str,
    problem: Problem,
    ours: Callable[[], Tensor],
    formulas: dict[str, Callable[..., Tensor]],
    leaves: list[nn.Parameter],
    options: argparse.Namespace,
) -> Row:
    upstream = torch.randn_like(ours().detach())

    def gradients(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), leaves, upstream)

    def drawing(formula: Callable[..., Tensor]) -> Tensor:
        return formula(*problem.random_draws())

    steps = {OURS: partial(gradients, ours)}
    our_draws = draw(problem.seed, problem.positions, VARIANTS, problem.shape.draws)
    torch.compiler.reset()
    compiled = torch.compile(drawing, dynamic=False, disable=options.quick)
    for name, formula in formulas.items():
        for found, wanted in zip(gradients(ours), gradients(partial(formula, *our_draws)), strict=True):
            if (
                not (found - wanted).norm() < 0.02 * wanted.norm()
            ):  # bfloat16's rounding is under half of this
                raise SystemExit(f"{work}: our gradients are not those of the {name}.")
        steps[name] = partial(gradients, partial(compiled, formula))
    if options.device.type != "cuda":
        return Row(work, side_by_side(steps, repeats=9, warmup=2))
    return _on_gpu(work, steps)


def _on_gpu(work: str, steps: dict[str, "partial[tuple[Tensor, ...]]"]) -> Row:
    """Replayed as CUDA graphs, since launching kernels this short takes longer than running them."""
    from triton.testing import do_bench_cudagraph

    launched = Row(work, side_by_side(steps, repeats=5, warmup=1, calls=50))
    notes = {f"seconds without a graph, {name}": launched.median(name) for name in steps}
    notes |= {f"peak MB, {name}": _peak_megabytes(run) for name, run in steps.items()}
    replayed = {name: do_bench_cudagraph(run, return_mode="all") for name, run in steps.items()}
    return Row(work, {name: [time / 1000 for time in times] for name, times in replayed.items()}, notes)


def _peak_megabytes(run: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _roofline_seconds(shape: Shape) -> float:
    """Forward and backward each make one product, and each move the draws' features and their Δ once."""
    rows = shape.batch * shape.draws
    operations, moved = 2 * rows * shape.text_dim * shape.width, 2 * rows * (shape.width + shape.text_dim)
    return 2 * max(operations / H100_FLOPS, moved / H100_BANDWIDTH)


def shapes(options: argparse.Namespace) -> list[Shape]:
    if options.quick:
        return [Shape(8, 3, 16, 32, 10)]
    return GPU_SHAPES if options.device.type == "cuda" else CPU_SHAPES


def rows(options: argparse.Namespace) -> Iterator[Row]:
    if options.device.type == "cuda":
        yield features_row(shapes(options)[0], options)
    for shape in shapes(options):
        yield loss_row(shape, options)


if __name__ == "__main__":
    chosen = arguments(__doc__).parse_args()
    report(rows(chosen), chosen)
