"""Compiled backbones in the cache folder. Finding one needs no PyTorch."""

from typing import Any

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.files import cache_folder
from tdma_scale.inference.cache import Cache, cache_key
from tdma_scale.inference.runtime.session import VERSION, onnx_runtime


class KeptGraphs:
    """One backbone's graphs, by precision."""

    def __init__(self, architecture: dict[str, Any], digest: str, preprocessing: Preprocessing) -> None:
        layers = {key: value for key, value in architecture.items() if key != "pretrained_from"}
        self._identity = (
            VERSION,
            layers,
            digest,
            preprocessing.image_size,
            preprocessing.mean,
            preprocessing.std,
        )
        self._cache = Cache(cache_folder("compiled"))

    def read(self, precision: str) -> bytes | None:
        return next(filter(None, map(self._cache.read, self._cache.files(self._key(precision)))), None)

    def write(self, precision: str, graph: bytes) -> None:
        self._cache.write(self._key(precision), graph)

    def _key(self, precision: str) -> str:
        return cache_key(*self._identity, onnx_runtime().__version__, precision)


def graph_precision(precision: str) -> str:
    """What a plan's precision means on a CPU."""
    return "fp32" if precision == "auto" else precision
