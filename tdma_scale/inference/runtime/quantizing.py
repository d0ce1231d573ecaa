"""A float graph to int8.

The result depends on the weights alone. Were it calibrated on a dataset, one more image would change the
features of all the others, and none could be kept. `guard` checks it on the user's images.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.inference.network import Floats
from tdma_scale.inference.runtime.graph import FUSED, Graph
from tdma_scale.inference.runtime.probes import probes
from tdma_scale.inference.runtime.session import INPUT, open_session

# A layer stays in float if rounding its input would add more noise than this share of its output.
MOST_NOISE = {"int8": 0.1, "mixed": 0.015}
PROBES = 2
FEWEST_ROWS = 16  # a product with fewer takes no time, and its noise is not averaged away
SAMPLED_ROWS = 32
OUTSIZED = 10.0  # a row of so many times the median length would drown the mean of the others
# Rounding each row to its own range costs a pass. It is for layers this noisy whose step it at least halves.
NOISE_WORTH_A_PASS = 0.02
LOPSIDED = 4.0  # rows are scaled to at most 1, and to no less than about -1 / LOPSIDED


@dataclass(frozen=True)
class _Input:
    """What the probes gave a linear layer: figures for each channel, and some of the rows."""

    low: Floats
    high: Floats
    mean: Floats
    rows: Floats


@dataclass(frozen=True)
class _Linear:
    nodes: list[Any]  # the product, and the addition of its bias if it has one
    weight: Floats  # [inputs, outputs]
    bias: Floats


def quantized(graph: bytes, precision: str, preprocessing: Preprocessing) -> bytes | None:
    """None if it has no linear layer to quantise.

    Convolutions stay in float: in int8, ResNet-50's features moved several times as far, for little speed.
    """
    rewriter = _Rewriter(onnx.load_from_string(graph))
    # Branches and loops read constants and tensors out of the rewriter's sight.
    if rewriter.has_subgraphs:
        return None
    return rewriter.quantized(probes(PROBES, preprocessing), MOST_NOISE[precision])


class _Rewriter:
    """Gives linear layers int8 weights, and inputs that are rounded to the range that each image has."""

    def __init__(self, model: Any) -> None:
        self._model, self._graph = model, Graph(model, "int8_")
        self._nodes = list(model.graph.node)
        self.has_subgraphs = any(node.op_type in ("If", "Loop", "Scan") for node in self._nodes)
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers = {name: node for node in self._nodes for name in node.output}
        self._readers = defaultdict(list)
        for node in self._nodes:
            for name in node.input:
                self._readers[name].append(node)
        self._products = defaultdict(list)  # by their input
        for node in self._nodes:
            if node.op_type == "MatMul" and len(self._shape(node.input[1])) == 2:
                self._products[node.input[0]].append(node)

    def quantized(self, images: list[Floats], most_noise: float) -> bytes | None:
        replacements: dict[str, list[Any]] = {}  # the nodes that stand for an old one, by its output
        nodes = self._model.graph.node
        for name, seen in self._measured(images).items():
            layers, before = [self._linear(node) for node in self._products[name]], len(nodes)
            if len(seen.rows) >= FEWEST_ROWS and self._rewrite(name, layers, seen, most_noise):
                replacements |= {node.output[0]: [] for layer in layers for node in layer.nodes}
                replacements[layers[0].nodes[0].output[0]] = nodes[before:]
        if not replacements:
            return None
        ordered = [new for old in self._nodes for new in replacements.get(old.output[0], [old])]
        read, old = {name for node in ordered for name in node.input}, self._model
        constants = [tensor for tensor in old.graph.initializer if tensor.name in read]
        graph = onnx.helper.make_graph(ordered, old.graph.name, old.graph.input, old.graph.output, constants)
        model = onnx.helper.make_model(graph, opset_imports=old.opset_import, ir_version=old.ir_version)
        return bytes(model.SerializeToString())

    def _measured(self, images: list[Floats]) -> dict[str, _Input]:
        if not (names := list(self._products)):
            return {}
        for name in names:
            self._graph.output(name)
        session = open_session(self._model.SerializeToString())
        del self._model.graph.output[-len(names) :]
        measured = {}
        runs = [session.run(names, {INPUT: image}) for image in images]
        for name, *tensors in zip(names, *runs, strict=True):
            rows = np.concatenate([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors])
            some = rows[:: max(1, len(rows) // SAMPLED_ROWS)].copy()
            lengths = np.linalg.norm(rows, axis=1)
            mean = rows[lengths <= OUTSIZED * np.median(lengths)].mean(0)
            measured[name] = _Input(rows.min(0), rows.max(0), mean, some)
        return measured

    def _rewrite(self, name: str, layers: list[_Linear], seen: _Input, most_noise: float) -> bool:
        """Add the nodes that replace the layers which read `name`, unless they would be too noisy."""
        graph, weight = self._graph, np.concatenate([layer.weight for layer in layers], 1)
        norm, low, high, rows = self._own_norm(name, len(layers)), seen.low, seen.high, seen.rows
        shift, scale = _smoothing(low, high, weight) if norm else (np.zeros_like(low), np.ones_like(low))
        least = float(((low - shift) / scale).min(initial=0))
        most = float(((high - shift) / scale).max(initial=0))
        # Rounding to steps of s adds noise of s / √12 to each input. This is the output's, for a range of 1.
        noise = np.linalg.norm(np.linalg.norm(weight, axis=1) * scale) / 255 / 12**0.5
        signal = np.median(np.linalg.norm(rows @ weight, axis=1))
        # After a GELU, a few tokens can be a thousand times as large as the others.
        least_peak = np.float32(max(-LOPSIDED * least, 1e-3 * most, 1e-6))
        row_range = np.median(((rows - shift) / scale).max(1).clip(min=least_peak)) * (1 + 1 / LOPSIDED)
        by_row = noise * (most - least) > NOISE_WORTH_A_PASS * signal and 2 * row_range < most - least
        if not noise * (row_range if by_row else most - least) <= most_noise * signal:
            return False
        if norm:
            gain, offset = map(self._array, norm.input[1:])
            norm.input[1:] = graph.constant(gain / scale), graph.constant((offset - shift) / scale)
        if by_row:
            peaks = graph("Max", graph("ReduceMax", name, [-1]), least_peak)
            name = graph("Mul", name, graph("Reciprocal", peaks))
        for layer in layers:
            integers, steps = _rounded(layer.weight * scale[:, None])
            # What rounding the weights would add to the mean row is taken back.
            bias = layer.bias + seen.mean @ layer.weight - (seen.mean - shift) / scale @ (integers * steps)
            if by_row:
                product = graph("DynamicQuantizeMatMul", name, integers, steps, domain=FUSED)
                graph("Add", graph("Mul", product, peaks), bias)
            else:
                graph("DynamicQuantizeMatMul", name, integers, steps, "", bias, domain=FUSED)
            self._model.graph.node[-1].output[0] = layer.nodes[-1].output[0]
        return True

    def _linear(self, product: Any) -> _Linear:
        weight = self._array(product.input[1])
        match self._readers[product.output[0]]:
            case [addition] if addition.op_type == "Add":
                for name in addition.input:
                    if self._shape(name) == weight.shape[1:]:
                        return _Linear([product, addition], weight, self._array(name))
        return _Linear([product], weight, np.zeros(weight.shape[1], np.float32))

    def _own_norm(self, name: str, products: int) -> Any:
        """The layer norm that gives `name` to these products and to nothing else."""
        maker = self._makers.get(name)
        if maker is None or maker.op_type != "LayerNormalization" or len(self._readers[name]) != products:
            return None
        return maker if [len(self._shape(part)) for part in maker.input[1:]] == [1, 1] else None

    def _shape(self, name: str) -> tuple[int, ...]:
        """A constant's shape, and () for anything else."""
        return tuple(self._constants[name].dims) if name in self._constants else ()

    def _array(self, name: str) -> Floats:
        array: Floats = numpy_helper.to_array(self._constants[name])
        return array


def _rounded(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Integers, and the step of each output.

    An x86 without VNNI adds two neighbouring products in 16 bits, so no such pair of weights may sum past
    128. That takes far less than the bit which is usually given up, and every processor gets the same sums.
    """
    pairs = np.add.reduceat(weight, np.arange(0, len(weight), 2))
    steps = np.maximum(np.maximum(np.abs(weight).max(0), np.abs(pairs).max(0)) / 127, np.float32(1e-30))
    return np.rint(weight / steps).astype(np.int8), steps


def _smoothing(low: Floats, high: Floats, weight: Floats) -> tuple[Floats, Floats]:
    """A shift and scale for each channel, sharing its range out between input and weight (SmoothQuant)."""
    columns = weight / np.maximum(np.abs(weight).max(0), 1e-30)
    reach, weight_reach = (high - low) / 2, np.linalg.norm(columns, axis=1)
    return (low + high) / 2, np.sqrt(np.maximum(reach, 1e-5) / np.maximum(weight_reach, 1e-5))
