"""Holds an export against `predict`, on the same image files."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tdma_scale.data.preprocessing import Pixels, model_pixels
from tdma_scale.errors import UserError
from tdma_scale.inference.network import Floats, Network
from tdma_scale.inference.runtime.probes import drawn_pictures
from tdma_scale.inference.runtime.session import normalized
from tdma_scale.model.classifier import Classifier
from tdma_scale.probe.fitting import NEVER

TOLERANCE = 1e-3  # of the largest logit
INT8_TOLERANCE = 0.1  # where the least difference can round another way
DRAWN = 3


@dataclass(frozen=True)
class Exported:
    logits: Callable[[Floats], Any]  # of one normalised image
    prepare: Callable[[io.BytesIO], Floats]  # as its user would


class Trial:
    def __init__(self, model: Classifier, offsets: list[float], files: list[bytes]) -> None:
        self._files, self._config = files, model.config
        self._weight, bias = (part.detach().numpy() for part in (model.head.weight, model.head.bias))
        self._bias, preprocessing = bias + np.array(offsets), model.config.preprocessing
        self._pixels = [model_pixels(file, preprocessing) for file in files] or drawn_pictures(
            DRAWN, preprocessing.image_size
        )
        self._known: dict[str, NDArray[np.float64]] = {}

    def logits(self, network: Network) -> NDArray[np.float64]:
        if network.name not in self._known:
            rows = network.encode(self._pixels, _as_it_is, self._config.flip_average)
            self._known[network.name] = np.stack([row for _, row in rows]) @ self._weight.T + self._bias
        if np.isnan(self._known[network.name]).any():
            raise UserError("The model's outputs are NaN: its training diverged. Train it with a lower lr.")
        return self._known[network.name]

    def check(self, exported: Exported, alike: Network, predicts: Network, kind: str) -> str:
        """It must give the logits of `alike`. Returns its speed, and how often it agrees with `predicts`."""
        images = [normalized(pixels, self._config.preprocessing) for pixels in self._pixels]
        started, found = time.perf_counter(), np.concatenate([exported.logits(image) for image in images])
        speed, ours = len(images) / (time.perf_counter() - started), self.logits(alike)
        answerable = self._bias > NEVER / 2  # the others' logits would swamp the tolerance
        difference, tolerance = (
            np.abs(found - ours)[:, answerable].max(),
            INT8_TOLERANCE if kind == "int8" else TOLERANCE,
        )
        if not difference <= tolerance * np.abs(ours[:, answerable]).max():
            raise UserError(
                f"As {kind}, this model's logits would differ by {difference:.2g}, so nothing was written. "
                "Try another format or precision."
            )
        pace = f"{speed:.1f} images a second."
        if not self._files:
            return f"{pace} It was checked on drawn pictures only: give real ones with --images."
        labels = [self._label(exported, *each) for each in zip(self._files, images, found, strict=True)]
        same = int(np.equal(labels, self.logits(predicts).argmax(1)).sum())
        return f"{pace} It gives the label of `predict` for {same} of {len(labels)} real images."

    @staticmethod
    def _label(exported: Exported, file: bytes, ours: Floats, logits: Floats) -> int:
        try:
            theirs = exported.prepare(io.BytesIO(file))
        except (OSError, Image.DecompressionBombError):  # HEIC, say, which plain Pillow does not read
            return -1
        return int((logits if np.array_equal(theirs, ours) else exported.logits(theirs)).argmax())


def _as_it_is(pixels: Pixels) -> Pixels:
    return pixels
