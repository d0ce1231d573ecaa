"""Small real runs, in this process or in launched ones."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

from tdma_scale.recipe.loading import load_recipe
from tdma_scale.recipe.trees import merge, merge_recipes

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
BIN = Path(sys.executable).parent
RECIPE = {
    "report": False,
    "precision": "fp32",
    "log_every": 4,
    "data": {"image_size": 16, "workers": 2, "images": {"crop": "padded", "padding": 1, "flip": False}},
    "model": {"backbone": "convnet", "options": {"widths": [7, 17, 31], "pools": 2}},
    "text": {
        "encoder": TINY_BERT,
        "templates": ["a {}"],
        "attributes": ["thin", "thick", "tiny"],
        "draws": 3,
    },
    "stages": {
        "representation": {"epochs": 2, "batch_size": 36, "lr": 0.1, "augment": "text"},
        "crt": {"train": "classifier", "sampler": "class_balanced", "epochs": 1, "batch_size": 36},
    },
}
NO_BATCH_NORM = {
    "data": {"image_size": 32},
    "model": {"backbone": "test_convnext", "options": {"dims": [7, 11, 13, 17]}},
    "stages": {"representation": {"lr": 0.02}},
}


class Runs:
    def __init__(self, dataset, folder):
        self.dataset, self.folder = dataset, folder

    def recipe(self, name, *changes):
        """Write a recipe whose output is `folder/name`."""
        tree = merge(RECIPE, {"output": str(self.folder / name), "data": {"root": str(self.dataset)}})
        for change in changes:
            tree = merge_recipes(tree, change)
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(tree, sort_keys=False))
        return path

    def train(self, name, *changes):
        from tdma_scale.engine.run import run

        return run(load_recipe(self.recipe(name, *changes)))

    def results(self, name):
        return json.loads((self.folder / name / "results.json").read_text())

    def log(self, name):
        return [json.loads(line) for line in (self.folder / name / "metrics.jsonl").read_text().splitlines()]

    def weights(self, name, stage="crt"):
        return load_file(self.folder / name / stage / "model.safetensors")

    def assert_same_weights(self, one, other, stages=("representation", "crt"), atol=0.0):
        for stage in stages:
            ours, theirs = self.weights(one, stage), self.weights(other, stage)
            torch.testing.assert_close(
                ours, theirs, atol=atol, rtol=5 * atol, msg=lambda m, s=stage: f"{s}: {m}"
            )

    def checkpoints(self, name):
        return sorted((self.folder / name).glob("checkpoints/*.safetensors"))


def stop_after(monkeypatch, steps):
    """Ask for a stop during that step of the next run, counted over its stages."""
    from tdma_scale.engine.step.hooks import Hooks

    after, left = Hooks.after, iter(range(steps - 1, -1, -1))

    def counting(self, step):
        after(self, step)
        if next(left, None) == 0:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Hooks, "after", counting)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accelerate(processes, *flags, port=None):
    """A launch line as a user types it, up to the script."""
    kind = ["--multi_gpu"] if processes > 1 and "--config_file" not in flags else []
    address = ["--main_process_port", port or free_port()]
    return [BIN / "accelerate", "launch", *kind, "--num_processes", processes, *address, *flags]


def torchrun(processes):
    return [BIN / "torchrun", "--nproc_per_node", processes, "--master_port", free_port()]


def start(*words, **options):
    # Ranks are CPU processes here, whatever the machine has.
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": environment} | options
    return subprocess.Popen(list(map(str, words)), text=True, **options)


def finish(process, succeeds=True, timeout=400):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output
    return output


def wait_until(condition, process=None, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)
