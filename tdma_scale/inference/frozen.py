"""A model's backbone as a `Network`: compiled where that pays, and otherwise in PyTorch."""

from dataclasses import asdict

import torch

from tdma_scale.inference.eager import EagerNetwork, batch_rows, scoring_dtype
from tdma_scale.inference.network import Network
from tdma_scale.inference.runtime.kept_graphs import KeptGraphs, graph_precision
from tdma_scale.inference.runtime.session import CompiledNetwork
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.stored import QUANTIZED

# Multiplications in a job that pay for compiling: about 70 photos through a small ViT, 400 through ResNet-50.
WORTH_WRITING, WORTH_TRACING = 3e11, 2e12
WORTH_COMPILING_ON_A_GPU = 5e15
PIXELS_PER_USE = 256  # ViTs and ConvNets alike use each weight about once for so many pixels
SMALLEST_SIDE = 65  # smaller images are quicker in PyTorch's large batches
MOST_WEIGHTS = 450_000_000  # an ONNX graph holds 2 GB


class FrozenBackbone:
    """`keep` puts what is compiled in the cache. It is not for weights that will change again."""

    def __init__(
        self,
        model: Classifier,
        device: torch.device,
        *,
        cores: int,
        workers: int,
        device_batch: int | None = None,
        keep: bool = True,
    ) -> None:
        self.digest = model.backbone_digest()
        self._module, self._config, self._device = model.backbone, model.config, device
        self._cores, self._workers, self._device_batch, self._keep = cores, workers, device_batch, keep
        self._kept = KeptGraphs(asdict(model.config.architecture), self.digest, model.config.preprocessing)
        self._graphs: dict[str, bytes | None] = {}
        self._weights = sum(parameter.numel() for parameter in model.backbone.parameters())

    def for_scoring(self, precision: str, images: int) -> Network:
        """The network that `evaluate`, `predict` and a run's scoring all use for a plan's precision."""
        compiled = self.compiled(precision) if precision in QUANTIZED or self.pays(images) else None
        return compiled or self.eager(scoring_dtype(precision, self._device))

    def pays(self, images: int) -> bool:
        """Whether to compile. It never depends on the cache, or results would."""
        if not self._compilable() or self._work(images) < WORTH_WRITING:
            return False
        from tdma_scale.inference.runtime.vit import can_write

        return self._work(images) >= WORTH_TRACING or can_write(self._module)

    def compiled(self, precision: str) -> Network | None:
        """None if the backbone cannot be compiled at this precision."""
        precision = graph_precision(precision)
        graph = self.graph(precision)
        return CompiledNetwork(graph, precision, self._config.preprocessing, self._cores) if graph else None

    def eager(self, dtype: torch.dtype, images: int = 0) -> Network:
        """With enough `images`, a GPU compiles it. Scoring gives none, to round as `predict` does."""
        preprocessing, device = self._config.preprocessing, self._device
        return EagerNetwork(
            self._module,
            preprocessing,
            device,
            dtype,
            rows=batch_rows(self._device_batch, preprocessing.image_size, device),
            workers=self._workers,
            compiled=device.type == "cuda" and self._work(images) >= WORTH_COMPILING_ON_A_GPU,
        )

    def _work(self, images: int) -> float:
        return images * self._weights * self._config.preprocessing.image_size**2 / PIXELS_PER_USE

    def _compilable(self) -> bool:
        return (
            self._device.type == "cpu"
            and self._config.architecture.library != "plugin"  # its code may change under a kept graph
            and self._config.preprocessing.image_size >= SMALLEST_SIDE
            and self._weights <= MOST_WEIGHTS
        )

    def graph(self, precision: str) -> bytes | None:
        if not self._compilable():
            return None
        if precision not in self._graphs:
            graph = self._kept.read(precision)
            if graph is None and (graph := self._compile(precision)) and self._keep:
                self._kept.write(precision, graph)
            self._graphs[precision] = graph
        return self._graphs[precision]

    def _compile(self, precision: str) -> bytes | None:
        from tdma_scale.inference.runtime.quantizing import quantized
        from tdma_scale.inference.runtime.translating import float_graph

        preprocessing = self._config.preprocessing
        if precision not in QUANTIZED:
            return float_graph(self._module, preprocessing)
        exact = self.graph("fp32")
        return quantized(exact, precision, preprocessing) if exact else None
