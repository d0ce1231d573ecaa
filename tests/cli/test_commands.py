"""The commands as a new user meets them: from a wheel, outside the checkout."""

import csv
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from PIL import Image

from tests.images import class_folders, ordinary_files, write
from tests.training import BIN, TINY_BERT, accelerate

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files as a git repository of their own."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in git("ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "x"],
    ):
        git(*words, cwd=folder)
    return folder


def git(*words, cwd):
    return subprocess.run(["git", *words], cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--wheel-dir",
        folder,
        f"git+{repository.as_uri()}",
    ]
    subprocess.run(command, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel):
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", wheel.parent / "site", wheel]
    subprocess.run(command, check=True, capture_output=True)
    return wheel.parent / "site"


@pytest.fixture
def user(site, tmp_path):
    def run(*words, status=0, launcher=(site / "bin/tdma-scale",)):
        environment = os.environ | {"PYTHONPATH": str(site), "PATH": f"{BIN}:{os.environ['PATH']}"}
        command = list(map(str, (*launcher, *words)))
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


def test_the_wheel_from_a_git_url_has_every_file_in_one_package(repository, wheel, site, user):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = git("ls-files", "tdma_scale", "kernels", "shards", "recipes", cwd=repository).splitlines()
    files = [name for name in tracked if not (repository / name).is_symlink()]
    assert packed == {f"tdma_scale/{name.removeprefix('tdma_scale/')}" for name in files}
    code = "import sys, tdma_scale.cli.main as m; print(m.__file__, {'torch', 'numpy'} & set(sys.modules))"
    assert user("-c", code, launcher=[sys.executable]).stdout.split() == [
        str(site / "tdma_scale/cli/main.py"),
        "set()",
    ]


def test_the_demo(user, tmp_path):
    assert "few" in user("demo", "--output", "demo").stdout
    crt = json.loads((tmp_path / "demo/results.json").read_text())["stages"]["crt"]
    assert crt["all"] > 75
    again = json.loads(user("evaluate", "demo/crt", "demo/data", "--json").stdout)
    assert {key: again[key] for key in crt} | {"seconds": 0} == crt | {"seconds": 0}
    assert (tmp_path / "demo/report.html").stat().st_size > 50_000


def test_a_messy_folder_becomes_a_model_that_runs_without_us(user, tmp_path):
    photos = class_folders(tmp_path / "photos", {"=cmd": 1, "sea lion": 2}, 10)
    for name, data in (ordinary_files() | {".DS_Store": b"litter", "cut.png": b"\x89PNG"}).items():
        write(photos / "café" / name, data)
    assert "café/cut.png" in user("shard", "photos", "data", status=1).stderr
    user("shard", "photos", "data", "--skip-unreadable", "--holdout", "0.3")
    facts = json.loads(user("inspect", "data", "--json").stdout)
    assert [name["id"] for name in facts["classes"]] == ["=cmd", "café", "sea lion"]
    assert facts["splits"]["train"]["class_counts"] == [1, 11, 1]
    user(
        "train", "recipes/finetune.yaml", "data.root=data", "model.backbone=vit_small_patch14_dinov2.lvd142m"
    )

    done = user("predict", "runs/finetune/head", "photos", "gone.jpg", "--top", 9, "--json", status=1)
    assert "cut.png" in done.stderr
    assert "gone.jpg: no such file" in done.stderr
    answers = {row["path"]: row for row in json.loads(done.stdout)}
    assert len(answers) == 15
    assert {row["labels"][0] for path, row in answers.items() if "café" in path} == {"café"}
    (row,) = csv.DictReader(user("predict", "runs/finetune/head", "photos/=cmd", "--csv").stdout.splitlines())
    assert row["label"] == "'=cmd"

    user("export", "runs/finetune/head", "hub", "--format", "timm")
    user("export", "runs/finetune/head", "onnx", "--format", "onnx")
    net = timm.create_model(f"local-dir:{tmp_path / 'hub'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    images = transform(Image.open(photos / "sea lion/0.png"))[None]
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    ours = answers["photos/sea lion/0.png"]
    order = [net.pretrained_cfg["label_names"].index(label) for label in ours["labels"]]
    for logits in (net(images), torch.from_numpy(session.run(None, {"images": images.numpy()})[0])):
        assert logits.softmax(1)[0, order].tolist() == pytest.approx(ours["scores"], abs=2e-5)


def test_the_imagenet_recipe_runs_both_stages_on_real_images(user, real_data, tmp_path):
    for split in ("train", "test"):
        user("shard", real_data("imagenet-sample") / "imagenet-sample", "data/imagenet_lt", "--split", split)
    short = [
        f"stages.{stage}={{max_steps: 2, batch_size: 8, lr: 0.01}}" for stage in ("representation", "crt")
    ]
    text = f"text={{encoder: {TINY_BERT}, attributes: [red]}}"
    launcher = [*accelerate(1), "-m", "tdma_scale.train"]
    user(
        "recipes/imagenet_lt_crt.yaml", "data.image_size=32", "report=false", text, *short, launcher=launcher
    )
    results = json.loads((tmp_path / "runs/imagenet_lt_crt/results.json").read_text())
    assert [stage["samples"] for stage in results["stages"].values()] == [200, 200]
    config = json.loads((tmp_path / "runs/imagenet_lt_crt/crt/config.json").read_text())
    assert (config["architecture"]["name"], config["classes"][0]) == (
        "resnext50_32x4d",
        {"id": "n01440764", "text": "tench"},
    )


def test_recipes_are_listed_and_copied_and_mistakes_are_short(user, tmp_path):
    assert "launch/slurm.sbatch" in user("recipes").stdout
    user("recipes", "finetune", ".")
    assert (tmp_path / "finetune.yaml").read_bytes() == (ROOT / "recipes/finetune.yaml").read_bytes()
    for words, cause in [
        (("recipes", "finetune", "."), "exists"),
        (("train", "finetune.yaml"), "data.root is not set"),
        (("train", "finetun"), "Did you mean finetune.yaml"),
        (("inspect", "nowhere"), "no such folder"),
    ]:
        said = user(*words, status=1).stderr
        assert cause in said
        assert said.count("\n") == 1


def test_the_slurm_script_hands_each_node_its_rank_and_arguments_whole(tmp_path):
    programs = {
        "scontrol": "echo node1; echo node2",
        "srun": 'shift; SLURM_NODEID=1 exec "$@"',
        "accelerate": 'printf "%s\\n" "$@"',
    }
    for name, body in programs.items():
        write(tmp_path / name, f"#!/bin/sh\n{body}\n".encode()).chmod(0o755)
    job = {"JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": "2", "GPUS_ON_NODE": "8", "JOB_ID": "7"}
    environment = {f"SLURM_{key}": value for key, value in job.items()} | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}"
    }
    command = ["bash", ROOT / "recipes/launch/slurm.sbatch", "ddp.yaml", "recipe", "output=$HOME; a b"]
    words = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    flags = dict(zip(words[1::2], words[2::2], strict=True))
    assert [flags[f"--{name}"] for name in ("machine_rank", "num_processes", "main_process_ip")] == [
        "1",
        "16",
        "node1",
    ]
    assert words[-2:] == ["recipe", "output=$HOME; a b"]
