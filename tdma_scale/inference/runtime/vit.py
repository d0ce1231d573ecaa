"""timm's vision transformer (DINOv2, CLIP, SigLIP) written straight into ONNX.

Tracing it takes PyTorch's exporter many seconds, which would be much of a short run. This graph also does
less: attention is one operator, and where only the class token is read, the last block computes no other.
"""

from typing import Any

import numpy as np
from torch import Tensor, nn

from tdma_scale.inference.network import Floats
from tdma_scale.inference.runtime.graph import FUSED, Graph
from tdma_scale.inference.runtime.session import INPUT
from tdma_scale.model.backbones.from_joined import EPSILON, VIEWS, Joined, Member


def can_write(backbone: nn.Module) -> bool:
    members = backbone.backbones if isinstance(backbone, Joined) else [backbone]
    return all(vision_transformer(member) is not None for member in members)


def written_graph(backbone: nn.Module, size: int) -> Any:
    """timm has more variants than this knows, so the caller must compare the result with PyTorch's."""
    graph = Graph.of_one_image(size)
    if isinstance(backbone, Joined):
        parts = []
        for network, member in zip(backbone.backbones, backbone.members, strict=True):
            image, side = _member_input(graph, member, size), member.architecture["image_size"]
            parts += _features(graph, image, vision_transformer(network), side, member.layers)
        graph.output(graph("Concat", *parts, axis=2))
    else:
        graph.output(*_features(graph, INPUT, vision_transformer(backbone), size, []))
    return graph.model


def vision_transformer(backbone: nn.Module) -> Any:
    """The timm ViT that the backbone is, or wraps as open_clip does. None if there is none."""
    trunk = getattr(getattr(backbone, "visual", None), "trunk", backbone)
    libraries = [type(part).__module__.partition(".")[0] for part in trunk.modules()]
    is_vit = libraries[0] == "timm" and type(trunk).__name__ == "VisionTransformer"
    return trunk if is_vit and set(libraries) <= {"timm", "torch"} else None  # and so has no LoRA adapter


def _member_input(graph: Graph, member: Member, size: int) -> str:
    image, side = INPUT, member.architecture["image_size"]
    if side != size:
        image = graph("Resize", image, "", "", [1, 3, side, side], mode="linear", antialias=1)
    scale, shift = (np.array(values, np.float32)[:, None, None] for values in (member.scale, member.shift))
    image = graph("Add", graph("Mul", image, scale), shift)
    for axis in VIEWS[member.view]:
        image = graph("Slice", image, [-1], [-side - 1], [axis], [-1])
    return image


def _features(graph: Graph, image: str, vit: Any, size: int, layers: list[int]) -> list[str]:
    """The output, and then the poolings of each of `layers`: all [1, 1, width]."""
    tokens, pooled_layers = _norm(graph, _embedded(graph, image, vit, size), vit.norm_pre), []
    for layer, block in enumerate(vit.blocks):
        only_first = block is vit.blocks[-1] and vit.global_pool == "token" and layer not in layers
        tokens = _block(graph, tokens, block, only_first)
        if layer in layers:
            patches = graph("LayerNormalization", tokens, np.ones(vit.embed_dim), epsilon=EPSILON)
            mean = graph("ReduceMean", patches, [1])
            centred = graph("Sub", patches, mean)
            spread = graph("Sqrt", graph("ReduceMean", graph("Mul", centred, centred), [1]))
            pooled_layers += [mean, spread, graph("ReduceMax", patches, [1])]
    pooled = _norm(graph, _pooled(graph, _norm(graph, tokens, vit.norm), vit), vit.fc_norm)
    return [_linear(graph, pooled, vit.head) if isinstance(vit.head, nn.Linear) else pooled, *pooled_layers]


def _embedded(graph: Graph, image: str, vit: Any, size: int) -> str:
    """[1, tokens, width]"""
    layer, prefix = vit.patch_embed.proj, vit.num_prefix_tokens
    width, _, patch, _ = layer.weight.shape
    side = size // patch
    image = graph("Slice", image, [0, 0], [side * patch] * 2, [2, 3]) if size % patch else image
    patches = graph("Transpose", graph("Reshape", image, [3, side, patch, side, patch]), perm=[1, 3, 0, 2, 4])
    # What timm makes of blank patches is the prefix tokens and the positions, however it arranges them.
    blank = layer.weight.new_zeros((1, side, side, width) if vit.dynamic_img_size else (1, side**2, width))
    start = _array(vit._pos_embed(blank))[0]
    offsets = start[prefix:] + (0 if layer.bias is None else _array(layer.bias))
    rows = graph("Reshape", patches, [side**2, -1])
    tokens = graph("Gemm", rows, _array(layer.weight.flatten(1)), offsets, transB=1)
    return graph("Unsqueeze", graph("Concat", start[:prefix], tokens, axis=0) if prefix else tokens, [0])


def _block(graph: Graph, tokens: str, block: Any, only_first: bool) -> str:
    attention = block.attn
    together = _linear(graph, _norm(graph, tokens, block.norm1), attention.qkv)
    queries, keys, values = graph.several(3, "Split", together, axis=2, num_outputs=3)
    if only_first:
        queries, tokens = _first(graph, queries), _first(graph, tokens)
    mixed = graph("MultiHeadAttention", queries, keys, values, num_heads=attention.num_heads, domain=FUSED)
    tokens = graph("Add", tokens, _linear(graph, mixed, attention.proj, block.ls1))
    return graph("Add", tokens, _mlp(graph, _norm(graph, tokens, block.norm2), block.mlp, block.ls2))


def _pooled(graph: Graph, tokens: str, vit: Any) -> str:
    if vit.global_pool == "token":
        return _first(graph, tokens)
    if vit.num_prefix_tokens and not vit.pool_include_prefix:
        tokens = graph("Slice", tokens, [vit.num_prefix_tokens], [np.iinfo(np.int64).max], [1])
    if (pool := vit.attn_pool) is None:
        return graph("ReduceMean", tokens, [1])
    keys, values = graph.several(2, "Split", _linear(graph, tokens, pool.kv), axis=2, num_outputs=2)
    query = _array(pool.q(pool.latent))
    mixed = graph("MultiHeadAttention", query, keys, values, num_heads=pool.num_heads, domain=FUSED)
    pooled = _linear(graph, mixed, pool.proj)
    return graph("Add", pooled, _mlp(graph, _norm(graph, pooled, pool.norm), pool.mlp))


def _mlp(graph: Graph, tokens: str, mlp: Any, layer_scale: Any = None) -> str:
    hidden, activation = _linear(graph, tokens, mlp.fc1), type(mlp.act).__name__
    if activation == "QuickGELU":
        hidden = graph("QuickGelu", hidden, alpha=1.702, domain=FUSED)
    else:
        approximate = "tanh" if activation == "GELUTanh" else getattr(mlp.act, "approximate", "none")
        hidden = graph("Gelu", hidden, approximate=approximate)
    return _linear(graph, hidden, mlp.fc2, layer_scale)


def _linear(graph: Graph, tokens: str, layer: Any, layer_scale: Any = None) -> str:
    scale = _array(layer_scale.gamma) if hasattr(layer_scale, "gamma") else np.float32(1)
    product = graph("MatMul", tokens, _array(layer.weight).T * scale)
    return product if layer.bias is None else graph("Add", product, _array(layer.bias) * scale)


def _norm(graph: Graph, tokens: str, norm: Any) -> str:
    if isinstance(norm, nn.Identity):
        return tokens
    return graph("LayerNormalization", tokens, _array(norm.weight), _array(norm.bias), epsilon=norm.eps)


def _first(graph: Graph, tokens: str) -> str:
    return graph("Slice", tokens, [0], [1], [1])


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().numpy()
