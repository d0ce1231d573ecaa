"""What a competent user would write in place of `predict` and `train`. Each runs as a whole command.

The runtimes get a graph that is exported beforehand, and one stream for each core, decoding included.
"""

import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def has_silent_openvino() -> bool:
    """Its package reports usage unless it is installed without its dependencies."""
    return find_spec("openvino") is not None and find_spec("openvino_telemetry") is None


def quantize(graph: str, out: str) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(graph)
    del model.graph.value_info[:]  # the quantiser transposes the head, and trips on its recorded shape
    quantize_dynamic(model, out, op_types_to_quantize=["MatMul"], per_channel=True)


def onnx_runtime(graph: str, model: str, photos: str) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options)
    _label(lambda image: session.run(None, {"images": image})[0], model, photos)


def openvino(graph: str, model: str, photos: str) -> None:
    assert has_silent_openvino()
    import openvino

    core, own = openvino.Core(), threading.local()
    network = core.read_model(graph)
    network.reshape([1, *(side.get_length() for side in list(network.input().partial_shape)[1:])])
    compiled = core.compile_model(network, "CPU", {"NUM_STREAMS": CORES})  # in bf16 where the CPU has it

    def logits(image: Any) -> Any:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return own.request.infer([image])[0]

    _label(logits, model, photos)


def _label(logits: Callable[[Any], Any], model: str, photos: str) -> None:
    settings = json.loads(Path(model, "config.json").read_text())["preprocessing"]
    mean, std = np.array([settings["mean"], settings["std"]], np.float32)[..., None, None]

    def label(file: Path) -> int:
        image = Image.open(file).convert("RGB").resize([settings["image_size"]] * 2, Image.Resampling.BICUBIC)
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        return int(logits(((pixels / 255 - mean) / std)[None]).argmax())

    files = [Path(photos)] if Path(photos).is_file() else sorted(Path(photos).glob("*/*"))
    with ThreadPoolExecutor(CORES) as pool:
        for file, number in zip(files, pool.map(label, files), strict=True):
            print(file, number)


def scikit_learn(backbone: str, size: str, photos: str) -> None:
    import timm
    import torch
    from sklearn.linear_model import LogisticRegression
    from torchvision.datasets import ImageFolder

    resized = {"img_size": int(size)} if "vit" in backbone else {}
    network = timm.create_model(backbone, pretrained=True, num_classes=0, **resized).eval()
    settings = timm.data.resolve_model_data_config(network) | {"input_size": (3, int(size), int(size))}
    images = ImageFolder(photos, timm.data.create_transform(**settings))
    with torch.inference_mode():
        features = torch.cat([network(batch) for batch, _ in torch.utils.data.DataLoader(images, 16)])
    LogisticRegression(class_weight="balanced", max_iter=1000).fit(features.numpy(), images.targets)


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (quantize, onnx_runtime, openvino, scikit_learn)}
    peers[sys.argv[1]](*sys.argv[2:])
