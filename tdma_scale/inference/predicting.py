"""Labels for images. With its compiled backbone in the cache, a model needs no PyTorch for this."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from tdma_scale.data.preprocessing import Pixels, model_pixels
from tdma_scale.errors import UserError
from tdma_scale.inference.deciding import Rules
from tdma_scale.inference.network import Floats, Network, probabilities
from tdma_scale.inference.runtime.kept_graphs import KeptGraphs, graph_precision
from tdma_scale.inference.runtime.session import CompiledNetwork
from tdma_scale.model.novelty import Known
from tdma_scale.model.stored import StoredConfig, backbone_digest, planned_precision, read_config, read_head
from tdma_scale.results.escaping import printable
from tdma_scale.shards.images import UnreadableImage
from tdma_scale.shards.sources.samples import Sample, itemise
from tdma_scale.shards.walking import walk_images
from tdma_scale.shards.workers import usable_cores

if TYPE_CHECKING:
    from tdma_scale.inference.frozen import FrozenBackbone
    from tdma_scale.model.classifier import Classifier, ModelConfig

Source = str | Image.Image  # a file's path, or an open image
ROWS = 16  # labelled together
EXPECTED_IMAGES = 1000  # in this call and later ones, which a kept graph spares the import of PyTorch
FEW_IMAGES = 32  # a CPU labels them before PyTorch could reach a GPU


@dataclass(frozen=True)
class Prediction:
    path: str  # empty for a Pillow image that came from no file
    labels: list[str]  # class ids, the likeliest first
    scores: list[float]
    novelty: float | None  # None for a model that keeps nothing to tell it by
    answer: str | None = None  # only under an operating point, or a level of novelty

    def as_row(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "answer" or value is not None}


@dataclass(frozen=True)
class Predictor:
    network: Network
    weight: Floats
    bias: Floats
    config: "StoredConfig | ModelConfig"
    known: Known | None = None
    rules: Rules | None = None

    @classmethod
    def of_folder(
        cls, folder: Path, images: int, precision: str = "auto", rules: Rules | None = None
    ) -> "Predictor":
        """For a job of so many images."""
        config, known = read_config(folder), Known.load(folder)
        if (images <= FEW_IMAGES or not _may_have_gpu()) and (kept := _kept(folder, config, precision)):
            head = read_head(folder, len(config.classes))
            return cls(kept, head["weight"], head["bias"], config, known, rules)
        from tdma_scale.model.folder import load_model

        model = load_model(folder)
        backbone = frozen_here(model)
        planned = planned_precision(config.plan, backbone.digest, precision)
        return cls.of_model(model, backbone.for_scoring(planned, max(images, EXPECTED_IMAGES)), known, rules)

    @classmethod
    def of_model(
        cls, model: "Classifier", network: Network, known: Known | None = None, rules: Rules | None = None
    ) -> "Predictor":
        weight, bias = (part.detach().cpu().numpy() for part in (model.head.weight, model.head.bias))
        return cls(network, weight, bias, model.config, known, rules)

    def predict(self, sources: Sequence[Source], top: int, problems: dict[str, str]) -> Iterator[Prediction]:
        """In the order of `sources`. An unreadable one goes into `problems` instead."""

        turn = threading.Lock()  # one open image may be given twice, and Pillow decodes it in place

        def load(number: int) -> Pixels | None:
            source = sources[number]
            try:
                if isinstance(source, str):
                    return model_pixels(Sample.of_file(source, "", source).read(), self.config.preprocessing)
                with turn:
                    return model_pixels(source, self.config.preprocessing)
            except UnreadableImage as error:
                problems[_path(source) or f"image {number}"] = str(error)
                return None

        rules, ids = self.rules, [name.id for name in self.config.classes]
        bias = self.bias if rules is None else self.bias + np.array(rules.offsets)
        for batch in batched(self.network.encode(range(len(sources)), load, self.config.flip_average), ROWS):
            numbers, features = [number for number, _ in batch], np.stack([row for _, row in batch])
            chances = probabilities(features, self.weight, bias)
            if not np.isfinite(chances).all():
                raise UserError(
                    "The model's outputs are NaN: its training diverged. Train it with a lower lr."
                )
            novelties = self.known.novelty(features).tolist() if self.known else [None] * len(batch)
            for number, row, novelty in zip(numbers, chances, novelties, strict=True):
                best = np.argsort(-row, kind="stable")[:top] if top > 1 else [row.argmax()]
                answer = rules.answer(row, novelty, ids) if rules and rules.decides else None
                labels, scores = [ids[label] for label in best], row[best].round(6).tolist()
                yield Prediction(_path(sources[number]), labels, scores, novelty, answer)


def frozen_here(model: "Classifier") -> "FrozenBackbone":
    """The model's backbone, with the whole of this machine to run on."""
    from tdma_scale.distributed.devices import best_device
    from tdma_scale.inference.frozen import FrozenBackbone

    return FrozenBackbone(model, best_device(), cores=usable_cores(), workers=usable_cores())


def image_files(paths: Sequence[Path], problems: dict[str, str]) -> list[str]:
    files = []
    for path in paths:
        found = list(walk_images(path)) if path.is_dir() else [str(path)]
        if not found:
            problems[str(path)] = "holds no images"
        files += found
    return list(dict.fromkeys(files))


def refuse_unlabelled(problems: dict[str, str]) -> None:
    if problems:
        listed = itemise({printable(path): why for path, why in sorted(problems.items())}, len(problems))
        raise UserError(f"{len(problems):,} of the paths gave no label:\n{listed}")


def _kept(folder: Path, config: StoredConfig, asked: str) -> Network | None:
    """The compiled backbone, if the cache has it."""

    def compiled(digest: str) -> Network | None:
        planned = graph_precision(planned_precision(config.plan, digest, asked))
        graph = KeptGraphs(config.architecture, digest, config.preprocessing).read(planned)
        return CompiledNetwork(graph, planned, config.preprocessing, usable_cores()) if graph else None

    # The weights are nearly always those of the plan, so its graph is read while they are checked.
    with ThreadPoolExecutor(1) as pool:
        digest, expected = pool.submit(backbone_digest, folder), config.plan and config.plan.backbone
        network = compiled(expected) if expected else None
    return network if digest.result() == expected else compiled(digest.result())


def _path(source: Source) -> str:
    return source if isinstance(source, str) else os.fsdecode(getattr(source, "filename", ""))


def _may_have_gpu() -> bool:
    """Only PyTorch can tell for sure."""
    return sys.platform != "linux" or any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))
