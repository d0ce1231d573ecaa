"""ONNX Runtime itself: the only place that imports it."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tdma_scale.data.preprocessing import Pixels, Preprocessing
from tdma_scale.inference.network import Floats, Item, Load, in_order

if TYPE_CHECKING:
    from torch import Tensor

INPUT = "images"
VERSION = 3  # part of both caches' keys: raise it when the same backbone would be compiled differently


def onnx_runtime() -> Any:
    # Its official builds report to Microsoft, unless this is set before they start.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def open_session(graph: bytes | Path) -> Any:
    """A session that computes in its caller's thread. Several threads may call it at once."""
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def normalized(pixels: Pixels, preprocessing: Preprocessing) -> Floats:
    """One image as a graph's input, [1, 3, size, size]."""
    mean, std = np.array([preprocessing.mean, preprocessing.std], np.float32)[..., None, None]
    image = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    image *= 1 / (255 * std)
    image -= mean / std
    return image[None]


class CompiledNetwork:
    """Each core takes one image at a time, from its file to its features.

    One image's activations stay in the core's cache, and its result cannot depend on any other image.
    """

    def __init__(self, graph: bytes, precision: str, preprocessing: Preprocessing, streams: int) -> None:
        self.name = f"onnxruntime {onnx_runtime().__version__} {VERSION} {precision}"
        self._graph, self._preprocessing, self._streams = graph, preprocessing, streams

    @cached_property
    def _session(self) -> Any:
        return open_session(self._graph)

    def encode(self, items: Iterable[Item], load: Load[Item], flip: bool) -> Iterator[tuple[Item, Floats]]:
        session = self._session

        def work(item: Item) -> Floats | None:
            pixels = load(item)
            return None if pixels is None else _run(session, normalized(pixels, self._preprocessing), flip)

        return in_order(work, items, self._streams)

    def encode_batches(self, batches: Iterable["Tensor"], flip: bool) -> Iterator[Floats]:
        session = self._session
        images = (image[None] for batch in batches for image in batch.contiguous().numpy())
        return (row for _, row in in_order(lambda image: _run(session, image, flip), images, self._streams))


def _run(session: Any, image: Floats, flip: bool) -> Floats:
    features: Floats = session.run(None, {INPUT: image})[0].ravel()
    return (features + _run(session, image[..., ::-1].copy(), False)) / 2 if flip else features
