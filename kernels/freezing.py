"""A convolutional network rewritten for inference on a CPU, with fewer passes over its activations."""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

_SMALL_MAP = 7  # pixels a side


def frozen(network: nn.Module, device: torch.device, dtype: torch.dtype = torch.float32) -> nn.Module:
    """`network` on `device` in eval mode, or a faster copy of it, to run in `dtype` without gradients."""
    network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    if not (_has_one_dnn(device, dtype) and any(type(part) is nn.BatchNorm2d for part in network.modules())):
        return network
    try:
        traced = fx.symbolic_trace(copy.deepcopy(network))
    except Exception:  # Tracing fails in many ways where a forward pass branches on its input.
        return network
    for node in list(traced.graph.nodes):
        if type(_layer(traced, node)) is nn.Identity and isinstance(node.args[0], fx.Node):
            _bypass(node)
    for node in list(traced.graph.nodes):
        if faster := _fused_convolution(traced, node, dtype) or _halving(_layer(traced, node)):
            # Under a new name, since one layer may serve several nodes.
            node.target = f"frozen_{node.name}"
            traced.add_submodule(node.target, faster)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.eval()


class _Convolution(nn.Module):
    """oneDNN's convolution with its bias and ReLU, on weights that are laid out once for each input shape."""

    def __init__(self, layer: nn.Conv2d, relu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self._layer, self._dtype = layer.requires_grad_(False), dtype
        self._activation = "relu" if relu else "none"
        self._prepared: dict[torch.Size, tuple[Any, ...]] = {}

    def forward(self, maps: Tensor) -> Tensor:
        padded = self._layer.groups == 1 and self._layer.padding != (0, 0)
        if not (padded and max(maps.shape[2:]) <= _SMALL_MAP < len(maps)):
            return self._convolve(maps.to(self._dtype, memory_format=torch.channels_last))
        # oneDNN vectorises along the last axis and skips padding on the others, so the batch goes last.
        stack = (
            maps.permute(1, 2, 3, 0)[None].to(self._dtype).contiguous(memory_format=torch.channels_last_3d)
        )
        return self._convolve(stack)[0].permute(3, 0, 1, 2).contiguous(memory_format=torch.channels_last)

    def _convolve(self, maps: Tensor) -> Tensor:
        if maps.shape not in self._prepared:
            self._prepared = {maps.shape: self._prepare(maps.shape)}
        arguments: Any = *self._prepared[maps.shape], self._activation, [], ""
        result: Tensor = torch.ops.mkldnn._convolution_pointwise(maps, *arguments)
        return result

    def _prepare(self, shape: torch.Size) -> tuple[Any, ...]:
        layer, extra = self._layer, len(shape) - 4
        weight = layer.weight.to(self._dtype).view(*layer.weight.shape, *[1] * extra)
        geometry = (
            (*layer.padding, *[0] * extra),
            (*layer.stride, *[1] * extra),
            (*layer.dilation, *[1] * extra),
            layer.groups,
        )
        bias = None if layer.bias is None else layer.bias.to(self._dtype)
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, shape), bias, *geometry


class _Halving(nn.Module):
    """`MaxPool2d(2)`, which would spend most of its time on the indices that a backward pass needs."""

    def forward(self, maps: Tensor) -> Tensor:
        rows = torch.maximum(maps[:, :, :-1:2], maps[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def _has_one_dnn(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _fused_convolution(traced: fx.GraphModule, node: fx.Node, dtype: torch.dtype) -> nn.Module | None:
    """One layer for a convolution and the BatchNorm and ReLU that alone read it, which leave the graph."""
    layer = _layer(traced, node)
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    norm = _only_reader(traced, node)
    if type(norm) is nn.BatchNorm2d and norm.track_running_stats:
        layer = fuse_conv_bn_eval(layer, norm)
        _bypass(next(iter(node.users)))
    if relu := type(_only_reader(traced, node)) is nn.ReLU:
        _bypass(next(iter(node.users)))
    return _Convolution(layer, relu, dtype)


def _halving(layer: nn.Module | None) -> nn.Module | None:
    if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
        return None
    return (
        _Halving()
        if (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == (2, 2, 0, 1)
        else None
    )


def _layer(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    if node.op != "call_module" or len(node.args) != 1 or node.kwargs:
        return None
    return traced.get_submodule(str(node.target))


def _only_reader(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    return _layer(traced, next(iter(node.users))) if len(node.users) == 1 else None


def _bypass(node: fx.Node) -> None:
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)
