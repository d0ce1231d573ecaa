"""A PyTorch backbone as an ONNX graph of one image."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.inference.eager import evaluating, on_device
from tdma_scale.inference.runtime.graph import OPSET
from tdma_scale.inference.runtime.probes import probes
from tdma_scale.inference.runtime.session import INPUT, open_session
from tdma_scale.inference.runtime.vit import can_write, written_graph

AGREEMENT = 1e-4  # of the features' length


def float_graph(backbone: nn.Module, preprocessing: Preprocessing) -> bytes | None:
    """A graph that was seen to give the backbone's features, or None."""
    backbone = on_device(backbone, torch.device("cpu"))
    (image,) = probes(1, preprocessing)
    with evaluating(backbone):
        wanted = backbone(torch.from_numpy(image)).numpy().ravel()
        writers: list[Callable[[], Any]] = [
            lambda: traced(backbone, torch.from_numpy(image), opset_version=OPSET).model_proto
        ]
        if can_write(backbone):
            writers.insert(0, lambda: written_graph(backbone, preprocessing.image_size))
        for write in writers:
            with suppress(Exception):  # unusual networks fail in many ways, and PyTorch runs them all
                graph: bytes = write().SerializeToString()
                found = open_session(graph).run(None, {INPUT: image})[0].ravel()
                if np.linalg.norm(found - wanted) <= AGREEMENT * np.linalg.norm(wanted):
                    return graph
    return None


def traced(network: nn.Module, images: torch.Tensor, **options: Any) -> Any:
    """What PyTorch's exporter makes of the network."""
    with _exporter_silenced():
        program = torch.onnx.export(network, (images,), input_names=[INPUT], verbose=False, **options)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # the exporter records stack traces, with this machine's paths
    return program


@contextmanager
def _exporter_silenced() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
