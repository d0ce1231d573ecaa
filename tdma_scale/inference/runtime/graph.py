"""Writing an ONNX graph node by node."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tdma_scale.inference.runtime.session import INPUT

OPSET = 21
FUSED = "com.microsoft"  # the domain of ONNX Runtime's own operators


class Graph:
    """Adds to a model. An input is the name of an earlier output, or an array, which becomes a constant."""

    def __init__(self, model: Any, prefix: str, fused: bool = True) -> None:
        self.model, self._prefix, self._count = model, prefix, 0
        if fused and all(opset.domain != FUSED for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid(FUSED, 1))

    @classmethod
    def of_one_image(cls, size: int) -> "Graph":
        return cls._empty([1, 3, size, size], "t")

    @classmethod
    def of_batches(cls, size: int) -> "Graph":
        return cls._empty(["batch", 3, size, size], "batch_")

    @classmethod
    def _empty(cls, shape: list[Any], prefix: str) -> "Graph":
        images = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, shape)
        empty, opsets = helper.make_graph([], "backbone", [images], []), [helper.make_opsetid("", OPSET)]
        return cls(helper.make_model(empty, opset_imports=opsets, ir_version=10), prefix)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        outputs = [self._name() for _ in range(count)]
        self.model.graph.node.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def constant(self, value: Any) -> str:
        array, name = np.asarray(value), self._name()
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def output(self, name: str) -> None:
        self.model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))

    def _name(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"
