"""Features drawn from known Gaussians, with a text for each class that points near its mean."""

import numpy as np
import torch

from tdma_scale.probe.fitting import Examples

WIDTH = 41


class World:
    def __init__(self, classes, seed=0, noise=2.0):
        self.random, self.noise = np.random.default_rng(seed), noise
        self.means = self.random.normal(size=(classes, WIDTH))
        self.text = torch.tensor(self.means + self.random.normal(0, 0.5, self.means.shape)).float()

    def draw(self, counts, random=None):
        labels = np.repeat(np.arange(len(counts)), counts)
        features = (
            3 + self.means[labels] + (random or self.random).normal(0, self.noise, (len(labels), WIDTH))
        )
        return torch.tensor(features).float(), labels

    def examples(self, counts, text=None, joint=True):
        return examples_of(*self.draw(counts), len(counts), text=text, joint=joint)

    def recalls(self, probe):
        features, labels = self.draw([200] * len(self.means), np.random.default_rng(7))
        right = (features @ probe.weight.T + probe.bias).argmax(1).numpy() == labels
        return 100 * right.reshape(-1, 200).mean(1)


def examples_of(features, labels, classes, groups=None, parts=None, **more):
    groups = np.arange(len(labels)) if groups is None else groups
    parts = parts or {"all": slice(0, features.shape[1])}
    return Examples(features, labels, groups, classes, parts, torch.ones(features.shape[1]), **more)
