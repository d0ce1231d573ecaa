"""What the class names give the probe on the photo sets' `test`, beside controls that mean nothing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from benchmarks.photo_features import SEEDS, PhotoSet, kept_sets, print_table
from tdma_scale import TextAugment
from tdma_scale.engine.stages.augmenting import with_draws
from tdma_scale.probe.fitting import Examples, fit_probe
from tdma_scale.probe.folds import at_most
from tdma_scale.text.bank import load_bank

WORDS = {"encoder": "hf-hub:timm/ViT-B-16-SigLIP2", "templates": ["a photo of a {}"]}
ATTRIBUTES = ["red colored", "white colored", "small sized", "big sized"]
ALL = 10**9
CASES = {  # the most images in a class of the rarest third, and in any other
    "All images": (ALL, ALL),
    "The rarest third with one image": (1, ALL),
    "The rarest third with no image": (0, ALL),
    "Every class with one image": (1, 1),
}


def variants(examples: Examples, deltas: torch.Tensor, seed: int) -> Iterator[tuple[str, Examples]]:
    text, random = examples.text, np.random.default_rng(seed)
    order = random.permutation(len(text))
    yield "no text", replace(examples, text=None)
    yield "the names", examples
    yield "another class's name", replace(examples, text=text[np.roll(order, 1)[order.argsort()]])
    yield "noise for names", replace(examples, text=torch.tensor(random.normal(size=text.shape)).float())
    augment = TextAugment(deltas, text.shape[1], 8, projection="identity", seed=seed)
    yield "the names and the paper's Δ", with_draws(examples, augment)


def recalls(photos: PhotoSet, examples: Examples, seed: int) -> np.ndarray:
    probe, labels = fit_probe(examples, seed), photos.test_labels
    right = (photos.test @ probe.weight.T + probe.bias).argmax(1).numpy() == labels
    return 100 * np.bincount(labels, right) / np.bincount(labels)


def thinned(photos: PhotoSet, rare_most: int, others_most: int, seed: int) -> Examples:
    """Each repeat has a seed of its own for the folds, and for the choice of images."""
    labels, rare = photos.train.labels, np.isin(np.arange(len(photos.names)), photos.rarest_third())
    most, random = np.where(rare, rare_most, others_most), np.random.default_rng(seed)
    return photos.only(np.sort(at_most(np.arange(len(labels)), labels, most, random)))


def main() -> None:
    sets, tables = kept_sets(__doc__), defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name, photos in sets.items():
        deltas, rare = load_bank(photos.names, attributes=ATTRIBUTES, **WORDS).deltas, photos.rarest_third()
        for (title, most), seed in product(CASES.items(), SEEDS):
            for variant, examples in variants(thinned(photos, *most, seed), deltas, seed):
                if min(most) or variant == "the names":
                    found = recalls(photos, examples, seed)
                    tables[f"{title}: all classes"][variant][name].append(found.mean())
                    tables[f"{title}: the rarest third"][variant][name].append(found[rare].mean())
    for title, rows in tables.items():
        print(title)
        print_table(sets, rows)


if __name__ == "__main__":
    main()
