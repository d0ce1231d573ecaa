"""Labels for image files."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tdma_scale.data.transforms import eval_pixels, normalize
from tdma_scale.distributed.devices import device_batch
from tdma_scale.inference.reader import MOST_ROWS
from tdma_scale.model.classifier import Classifier
from tdma_scale.shards.images import UnreadableImage
from tdma_scale.shards.sources.samples import Sample
from tdma_scale.shards.walking import walk_images
from tdma_scale.shards.workers import usable_cores


@dataclass(frozen=True)
class Prediction:
    path: str
    labels: list[str]  # class ids, the likeliest first
    scores: list[float]


def image_files(paths: Sequence[Path], problems: dict[str, str]) -> list[str]:
    files = []
    for path in paths:
        found = list(walk_images(path)) if path.is_dir() else [str(path)]
        if not found:
            problems[str(path)] = "holds no images"
        files += found
    return list(dict.fromkeys(files))


def predict(
    model: Classifier, files: Sequence[str], top: int, device: torch.device, problems: dict[str, str]
) -> Iterator[list[Prediction]]:
    """Predictions in batches, in the order of `files`. An unreadable file goes into `problems` instead."""
    config = model.config
    network = model.to(device).eval()
    for batch in _decoded(model, files, device, problems):
        images = normalize(torch.stack(list(batch.values())).to(device), config.preprocessing)
        with torch.no_grad():
            scores, labels = network(images).softmax(1).topk(min(top, len(config.classes)))
        yield [
            Prediction(path, [config.classes[label].id for label in row], [round(one, 6) for one in chances])
            for path, row, chances in zip(batch, labels.tolist(), scores.tolist(), strict=True)
        ]


def _decoded(
    model: Classifier, files: Sequence[str], device: torch.device, problems: dict[str, str]
) -> Iterator[dict[str, Tensor]]:
    preprocessing = model.config.preprocessing
    size = min(MOST_ROWS, device_batch(None, preprocessing.image_size, device))

    def decode(file: str) -> Tensor:
        return eval_pixels(Sample.of_file(file, "", file).read(), preprocessing)

    def collect(jobs: dict[str, Future[Tensor]]) -> Iterator[dict[str, Tensor]]:
        pixels = {}
        for file, job in jobs.items():
            try:
                pixels[file] = job.result()
            except UnreadableImage as error:
                problems[file] = str(error)
        if pixels:
            yield pixels

    with ThreadPoolExecutor(usable_cores()) as pool:
        ahead: deque[dict[str, Future[Tensor]]] = deque()
        for start in range(0, len(files), size):
            ahead.append({file: pool.submit(decode, file) for file in files[start : start + size]})
            if len(ahead) > 1:
                yield from collect(ahead.popleft())
        for jobs in ahead:
            yield from collect(jobs)
