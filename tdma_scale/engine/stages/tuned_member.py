"""Offers a probe one more member: a copy of a frozen one, with its last layers tuned on the dataset.

A network knows the images that tuned it, so its own features of them would mislead cross-validation. Two
copies are tuned, each on one half of the folds, and each stands in for the member when the other half is
asked about. The member itself has the mean of their weights.
"""

import copy
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn

from tdma_scale.data.loader import read_batches
from tdma_scale.errors import UserError
from tdma_scale.inference.examples import MOST_BYTES
from tdma_scale.inference.reader import Reader, finest_plan
from tdma_scale.inference.runtime.vit import vision_transformer
from tdma_scale.model.backbones.from_joined import Joined, member_input
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.encoding import encode
from tdma_scale.model.heads import set_head
from tdma_scale.probe.fitting import Examples, fit_probe, folds_of
from tdma_scale.probe.folds import FOLDS, Numbers, even_sample
from tdma_scale.probe.tuning import BATCH, Tail, step_count, tune
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.results.metrics import recalls
from tdma_scale.terminal import progress_bar, remarks

HALF_OF_FOLD = np.arange(FOLDS) % 2
FEWEST_IMAGES, MOST_IMAGES = 16, 384  # that tune one copy
TOKEN_BYTES = 2**30  # of those images
Tuned = tuple[dict[str, Tensor], list[Tensor]]  # the mean weights, and each copy's features of every image


def with_tuned_member(
    model: Classifier,
    examples: Examples,
    methods: StageMethods,
    reader: Reader,
    dtype: torch.dtype,
    seed: int,
) -> tuple[Classifier, Examples]:
    """Both come back as they are if there is nothing to tune, or no need."""
    layers, joined = methods.kind.tuned_layers, model.backbone
    if not layers:
        return model, examples
    numbers = _tunable(joined, layers) if isinstance(joined, Joined) else []
    tuner = _Tuner(examples, reader, dtype, seed)

    def tuned() -> Tuned | None:
        if not numbers:
            remarks.print(f"Nothing is tuned: no joined member is a plain ViT of over {layers} layers.")
            return None
        assert isinstance(joined, Joined)
        if obstacle := tuner.obstacle(methods.kind.tune_below, joined.members[numbers[-1]].widths[0]):
            remarks.print(f"Nothing is tuned: {obstacle}.")
            return None
        try:
            return tuner.run(model, numbers[-1], layers, methods.name)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The GPU ran out of memory while tuning {layers} layers. "
                f"Lower {methods.key}.train_options.tuned_layers."
            ) from error

    if (found := reader.processes.on_main(tuned)) is None:
        return model, examples
    assert isinstance(joined, Joined)
    joined, architecture = joined.with_tuned_copy(numbers[-1], layers, model.config.architecture)
    vision_transformer(joined.backbones[-1]).load_state_dict(found[0], strict=False)
    grown, part = Classifier(joined, replace(model.config, architecture=architecture)), joined.parts()[-1]
    member, rows = grown.with_members([part.member]), np.arange(len(examples.labels))
    more = reader.features(member, "train", f"{methods.name}: tuned features", rows, dtype).cpu()
    grown.config = replace(grown.config, plan=finest_plan([model, member], grown))
    return grown, replace(
        examples,
        features=torch.cat([examples.features, more], 1),
        scales=torch.cat([examples.scales, torch.ones(more.shape[1])]),
        parts={**examples.parts, part.name: part.columns},
        stand_ins={part.name: [found[1][1 - half] for half in HALF_OF_FOLD]},
    )


def _tunable(joined: Joined, layers: int) -> list[int]:
    """Members that are a ViT and nothing more, and that no labels have tuned before."""
    return [
        number
        for number, (backbone, member) in enumerate(zip(joined.backbones, joined.members, strict=True))
        if (vit := vision_transformer(backbone)) is not None
        and len(vit.blocks) > layers
        and set(vit.parameters()) == set(backbone.parameters())
        and not member.tuned
    ]


class _Tuner:
    def __init__(self, examples: Examples, reader: Reader, dtype: torch.dtype, seed: int) -> None:
        self._examples, self._reader, self._seed = examples, reader, seed
        self._dtype = torch.float32 if dtype == torch.float16 else dtype  # which would need a loss scale
        halves, random = HALF_OF_FOLD[folds_of(examples, seed)], np.random.default_rng(seed)
        self._halves = [np.flatnonzero(halves == half) for half in (0, 1)]
        self._sample = partial(even_sample, labels=examples.labels, random=random)

    def obstacle(self, good_enough: float, width: int) -> str | None:
        examples = self._examples
        if min(map(len, self._halves)) < FEWEST_IMAGES:
            return "there are too few images, or groups of them"
        if examples.classes > MOST_IMAGES // 2:
            return f"there are over {MOST_IMAGES // 2} classes"
        if 4 * len(examples.labels) * (examples.features.shape[1] + 3 * width) > MOST_BYTES:
            return "its features and those of its two copies would pass the limit of 8 GiB"
        first = dict([next(iter(examples.parts.items()))])
        answers = fit_probe(replace(examples, parts=first), self._seed).answers.fair_only()
        if not len(answers.labels):
            return "cross-validation has too few classes to judge it by"
        balanced = np.nanmean(recalls(answers, examples.classes))
        return f"frozen features already give {balanced:.0f}%" if balanced >= good_enough else None

    @torch.no_grad()
    def run(self, model: Classifier, number: int, layers: int, title: str) -> Tuned:
        assert isinstance(model.backbone, Joined)
        examples, device = self._examples, self._reader.processes.device
        frozen = Tail(vision_transformer(model.backbone.backbones[number]), layers).to(device).eval()
        columns = next(part.columns for part in model.backbone.parts() if part.member == number)
        size = min(
            MOST_IMAGES, TOKEN_BYTES // (4 * frozen.vit.patch_embed.num_patches * frozen.vit.embed_dim)
        )
        halves, tails = [np.sort(self._sample(half, size=size)) for half in self._halves], []
        stand_ins = torch.zeros(2, *examples.features[:, columns].shape)
        with progress_bar(True) as bar:
            read = partial(self._tokens, frozen, model, number, bar, f"{title}: tokens")
            kept = [torch.cat([tokens for _, tokens in read(rows)]) for rows in halves]
            task = bar.add_task(f"{title}: tuning", total=sum(step_count(len(rows)) for rows in halves))
            for rows, tokens in zip(halves, kept, strict=True):
                tails.append(copy.deepcopy(frozen))
                head, labels = self._head(rows, columns).to(device), torch.from_numpy(examples.labels[rows])
                advance = partial(bar.advance, task)
                tune(tails[-1], head, tokens, labels, dtype=self._dtype, seed=self._seed, advance=advance)

            def note(rows: Tensor, tokens: Tensor) -> None:
                for features, tail in zip(stand_ins, tails, strict=True):
                    features[rows] = encode(tail, tokens.to(device), self._dtype).cpu()

            for rows, tokens in zip(halves, kept, strict=True):
                for pair in zip(torch.from_numpy(rows).split(BATCH), tokens.split(BATCH), strict=True):
                    note(*pair)
            for pair in read(np.setdiff1d(np.arange(len(examples.labels)), np.concatenate(halves))):
                note(*pair)
        one, other = (tail.tuned_weights() for tail in tails)
        return {name: (one[name] + other[name]) / 2 for name in one}, list(stand_ins)

    def _head(self, rows: Numbers, columns: slice) -> nn.Linear:
        """A probe of the frozen member, which has seen only these rows."""
        examples = self._examples
        features, scales = examples.features[rows][:, columns], examples.scales[columns]
        labels, groups = examples.labels[rows], examples.groups[rows]
        own = Examples(features, labels, groups, examples.classes, {"": slice(None)}, scales)
        probe, head = fit_probe(own, self._seed), nn.Linear(len(scales), examples.classes)
        set_head(head, probe.weight, probe.bias)
        return head

    def _tokens(
        self, frozen: Tail, model: Classifier, number: int, bar: Progress, title: str, rows: Numbers
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of `rows` with their tokens, on the host."""
        assert isinstance(model.backbone, Joined)
        if not len(rows):
            return
        reader, member = self._reader, model.backbone.members[number]
        device, task = reader.processes.device, bar.add_task(title, total=len(rows))
        batches = read_batches(
            reader.dataset,
            "train",
            rows,
            batch_size=BATCH,
            preprocessing=model.config.preprocessing,
            workers=reader.processes.workers(reader.workers),
            device=device,
        )
        with closing(batches):
            for own, batch in zip(torch.from_numpy(rows).split(BATCH), batches, strict=True):
                with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
                    tokens = frozen.tokens(member_input(member, batch.images))
                yield own, tokens.float().cpu()
                bar.advance(task, len(own))
