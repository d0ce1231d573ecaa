"""Compiled backbones give PyTorch's features."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.inference.guard import relative_error
from tdma_scale.inference.runtime.graph import Graph
from tdma_scale.inference.runtime.probes import probes
from tdma_scale.inference.runtime.quantizing import quantized
from tdma_scale.inference.runtime.session import INPUT, normalized, open_session
from tdma_scale.inference.runtime.translating import float_graph
from tdma_scale.inference.runtime.vit import written_graph
from tests.images import picture
from tests.inference.models import small_model

TINY = {"embed_dim": 64, "depth": 2, "num_heads": 2}


def run(graph, images):
    session = open_session(graph)
    return np.stack([session.run(None, {INPUT: image[None]})[0].ravel() for image in images])


def images_for(model):
    settings = model.config.preprocessing
    size = (settings.image_size,) * 2
    return np.concatenate([normalized(np.array(picture(seed, size)), settings) for seed in range(6)])


@torch.no_grad()
def exact(model, images):
    return model.backbone(torch.from_numpy(images)).numpy()


def operators(graph):
    return [node.op_type for node in onnx.load_from_string(graph).graph.node]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_small_patch14_dinov2", TINY),  # 80 pixels are no whole number of its patches
        ("vit_small_patch14_reg4_dinov2", TINY),
        ("vit_base_patch16_siglip_224", TINY | {"act_layer": "gelu_tanh"}),
        ("vit_base_patch16_224", TINY | {"global_pool": "avg", "qkv_bias": False, "dynamic_img_size": True}),
        ("open_clip:ViT-B-32-quickgelu", {"layers": 2, "width": 64, "patch_size": 16}),
    ],
)
def test_each_kind_of_vit_is_written_directly(name, options):
    model = small_model(name, options=options)
    images = images_for(model)
    with torch.no_grad():
        graph = written_graph(model.backbone, 80).SerializeToString()
    assert relative_error(run(graph, images), exact(model, images)) < 1e-4
    small = quantized(graph, "int8", model.config.preprocessing)
    assert operators(small).count("DynamicQuantizeMatMul") >= 5
    assert relative_error(run(small, images), exact(model, images)) < 0.05


@pytest.mark.parametrize(("name", "options"), [("test_vit", {"qk_norm": True}), ("test_convnext", {})])
def test_other_networks_are_traced_and_quantised(name, options):
    model = small_model(name, size=128, options=options)
    images, graph = images_for(model), float_graph(model.backbone, model.config.preprocessing)
    assert relative_error(run(graph, images), exact(model, images)) < 1e-4
    small = quantized(graph, "int8", model.config.preprocessing)
    assert "DynamicQuantizeMatMul" in operators(small)
    assert relative_error(run(small, images), exact(model, images)) < 0.1


class Branching(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) if images.mean() > 0 else images.amax((2, 3))


def test_a_network_that_branches_on_its_input_is_not_compiled():
    assert float_graph(Branching(), small_model().config.preprocessing) is None


@pytest.mark.parametrize("wide", ["a few tokens", "many channels"])
def test_large_values_do_not_drown_the_others(wide):
    settings, scale = small_model().config.preprocessing, np.where(np.arange(80) < 10, 1000.0, 1.0)
    graph, weight = Graph.of_one_image(80), np.random.default_rng(0).normal(size=(80, 8))
    if wide == "a few tokens":
        product = graph("MatMul", graph("Gelu", graph("Mul", INPUT, scale[:, None])), weight)
        graph.output(graph("Slice", product, [10], [80], [2]))
    else:
        graph.output(graph("MatMul", graph("Mul", INPUT, scale), weight / scale[:, None]))
    original, images = graph.model.SerializeToString(), np.concatenate(probes(5, settings)[2:])
    small = quantized(original, "int8", settings)
    if wide == "a few tokens":
        assert relative_error(run(small, images), run(original, images)) < 0.03
    else:
        assert small is None  # its only layer stays in float


@pytest.mark.parametrize("side", [63, 64])
def test_int8_sums_cannot_overflow_on_any_processor(side):
    chance, graph = np.random.default_rng(0), Graph.of_one_image(side)
    weight = chance.choice([-1.0, 1.0], (side, 40)) * chance.uniform(0.9, 1, (side, 40))
    graph.output(graph("MatMul", INPUT, weight))
    small = quantized(graph.model.SerializeToString(), "int8", Preprocessing(side))
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(small).graph.initializer)
    (integers,) = (one.astype(int) for one in constants if one.dtype == np.int8)
    assert 120 < np.abs(integers[:-1:2] + integers[1::2]).max() <= 128
    images = chance.choice(np.float32([0, 255]), (4, 3, side, side))
    assert relative_error(run(small, images), (images @ weight).reshape(4, -1)) < 0.01


WATCHED_START = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def watch(event, facts):
    if event == "import" and facts[0] == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"]  # raises, and so stops the import, if it is not set
        print("off")
sys.addaudithook(watch)
from tdma_scale.inference.predicting import Predictor
from tdma_scale.inference.runtime.session import onnx_runtime
onnx_runtime()
"""


def test_the_runtime_starts_with_its_telemetry_off():
    done = subprocess.run([sys.executable, "-c", WATCHED_START], capture_output=True, text=True)
    assert done.stdout == "off\n", done.stderr
