"""A model as one ONNX graph: a batch of images to their logits and their novelty."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from tdma_scale.inference.deciding import Rules
from tdma_scale.inference.runtime.graph import OPSET, Graph
from tdma_scale.inference.runtime.session import INPUT
from tdma_scale.inference.runtime.translating import traced
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.novelty import TINY, Known


class _Features(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.features(images)


def onnx_model(model: Classifier, quantized: bytes | None, known: Known | None, rules: Rules) -> Any:
    """`quantized` is the graph that `predict` runs. Without it, the export has only standard operators."""
    size = model.config.preprocessing.image_size
    if quantized is None:
        batch = ({0: torch.export.Dim("batch")},)
        program = traced(
            _Features(model), torch.zeros(2, 3, size, size), dynamic_shapes=batch, opset_version=OPSET
        )
        graph = Graph(program.model_proto, "head_", fused=False)
        features = graph.model.graph.output.pop().name
    else:
        graph = Graph.of_batches(size)
        features = _for_each_image(graph, quantized, graph("Unsqueeze", INPUT, [1]))
        if model.config.flip_average:
            mirrored = graph("Unsqueeze", graph("Slice", INPUT, [-1], [-size - 1], [3], [-1]), [1])
            features = graph("Mean", features, _for_each_image(graph, quantized, mirrored))
    weight, bias = (part.detach().numpy() for part in (model.head.weight, model.head.bias))
    logits = graph("Gemm", features, weight, bias + np.array(rules.offsets), transB=1)
    _name_output(graph, logits, "logits", ["batch", len(bias)])
    if known is not None:
        _name_output(graph, _novelty(graph, features, known), "novelty", ["batch"])
    config = asdict(model.config) | {"rules": asdict(rules)}
    helper.set_model_props(
        graph.model, {key: json.dumps(config[key]) for key in ("classes", "preprocessing", "rules")}
    )
    return graph.model


def _for_each_image(graph: Graph, quantized: bytes, images: str) -> str:
    """One at a time, because each image is rounded to its own range."""
    body = onnx.compose.add_prefix_graph(onnx.load_from_string(quantized).graph, f"{images}_")
    return graph("Flatten", graph("Scan", images, body=body, num_scan_inputs=1))


def _novelty(graph: Graph, features: str, known: Known) -> str:
    """`Known.novelty`, operator by operator."""
    centred = graph("Sub", graph("Slice", features, [0], [len(known.centre)], [1]), known.centre)
    points = centred
    if known.axes.size:
        points = graph("Sub", centred, graph("MatMul", graph("MatMul", centred, known.axes), known.axes.T))
    own, products = np.square(known.means).sum(1), graph("MatMul", points, known.means.T)
    lengths = graph("ReduceSumSquare", points, [1])
    squared = graph("Add", graph("Sub", lengths, graph("Mul", products, 2.0)), own)
    cosines = graph("Div", products, graph("Sqrt", graph("Max", graph("Mul", lengths, own), TINY)))
    terms = zip((graph("Log", graph("Max", squared, TINY)), cosines), known.weights, strict=True)
    strangeness = graph(
        "ReduceMin", graph("Sum", *(graph("Mul", *term) for term in terms), known.offsets), [1]
    )
    below = graph("Cast", graph("Less", known.reference, strangeness), to=TensorProto.FLOAT)
    return graph("ReduceMean", below, [1], keepdims=0)


def _name_output(graph: Graph, value: str, name: str, shape: list[Any]) -> None:
    graph.model.graph.node.append(helper.make_node("Identity", [value], [name]))
    graph.model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
