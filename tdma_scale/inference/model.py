"""A stored model as the library gives it: a module that also labels files and Pillow images."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from PIL import Image

from tdma_scale.errors import UserError
from tdma_scale.inference.deciding import Prior, Rules, Wishes, rules_for
from tdma_scale.inference.frozen import FrozenBackbone
from tdma_scale.inference.network import Network
from tdma_scale.inference.predicting import Predictor, Source, frozen_here, image_files, refuse_unlabelled
from tdma_scale.inference.runtime.session import CompiledNetwork
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.folder import load_as
from tdma_scale.model.novelty import Known
from tdma_scale.model.stored import planned_precision

Given = str | os.PathLike[str] | Image.Image


class Model(Classifier):
    folder: Path
    known: Known | None
    loaded_digest: str
    rules: dict[str, Rules | None]

    def predict(
        self,
        images: Given | Iterable[Given],
        top: int = 1,
        precision: str = "auto",
        *,
        prior: Prior = None,
        find: Mapping[str, float] | None = None,
        right: float | None = None,
        unknown_above: float | None = None,
    ) -> list[dict[str, Any]]:
        """The rows of `tdma-scale predict --json`: one for each file, Pillow image, or image in a folder."""
        if top < 1 or precision not in ("auto", "fp32"):
            raise UserError("top must be at least 1, and precision must be auto or fp32.")
        problems: dict[str, str] = {}
        sources: list[Source] = []
        for given in [images] if isinstance(images, str | os.PathLike | Image.Image) else images:
            if isinstance(given, Image.Image):
                sources.append(given)
            elif isinstance(given, str | os.PathLike):
                sources += image_files([Path(given).expanduser()], problems)
            else:
                raise UserError(f"predict takes paths and Pillow images, not {type(given).__name__}.")
        wishes, backbone = Wishes(prior, find, right, unknown_above), frozen_here(self)
        if repr(wishes) not in self.rules:  # working them out reads every held-out answer
            self.rules = {repr(wishes): rules_for(wishes, self.folder)}
        rules = self.rules[repr(wishes)]
        known = (
            self.known if backbone.digest == self.loaded_digest else None
        )  # it may have been trained since
        predictor = Predictor.of_model(self, self._network(backbone, precision, len(sources)), known, rules)
        rows = [row.as_row() for row in predictor.predict(sources, top, problems)]
        refuse_unlabelled(problems)
        return rows

    def _network(self, backbone: FrozenBackbone, asked: str, images: int) -> Network:
        precision = planned_precision(self.config.plan, backbone.digest, asked)
        key = backbone.digest, precision, self.config.preprocessing
        if key in _COMPILED.get(self, {}):
            return _COMPILED[self][key]
        network = backbone.for_scoring(precision, images)
        if isinstance(network, CompiledNetwork):
            _COMPILED[self] = {key: network}
        return network


# Kept outside the module, which must stay fit to copy and pickle.
_COMPILED: WeakKeyDictionary[Model, dict[object, Network]] = WeakKeyDictionary()


def load_model(folder: str | Path) -> Model:
    """Load a stage's model, on the CPU and in eval mode. Nothing is downloaded, and none of it is code."""
    model = load_as(Model, folder)
    model.folder, model.loaded_digest = Path(folder).expanduser().absolute(), model.backbone_digest()
    model.known, model.rules = Known.load(model.folder), {}
    return model
