import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tdma_scale.errors import UserError
from tdma_scale.text import build
from tdma_scale.text.bank import bank_path, load_bank

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
CLASSES = ["bull", "sea lion", "apple"]
SMALL = {"templates": ["a photo of a {}", "my {}."], "attributes": ["red", "at night", "big {} asleep"]}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    AutoModel.from_pretrained(TINY_BERT).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TINY_BERT).save_pretrained(folder)
    return folder


@pytest.fixture
def settings(model_folder, tmp_path):
    return SMALL | {"encoder": str(model_folder), "cache_dir": str(tmp_path / "cache")}


def loading_code(settings):
    return f"from tdma_scale.text.bank import load_bank; bank = load_bank({CLASSES}, **{settings})"


@pytest.mark.parametrize("prompts_at_once", [1, 6, 2048])
def test_the_bank_holds_variant_minus_plain(model_folder, settings, monkeypatch, prompts_at_once):
    monkeypatch.setattr(build, "PROMPTS_AT_ONCE", prompts_at_once)
    model, tokenizer = AutoModel.from_pretrained(model_folder), AutoTokenizer.from_pretrained(model_folder)

    @torch.no_grad()
    def e(text):
        layers = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        return torch.stack(layers[1:]).mean((0, 1, 2))

    def check(ours, expected):
        torch.testing.assert_close(ours, torch.stack(expected), atol=1e-5, rtol=0)

    bank = load_bank(CLASSES, **settings)
    for label, name in enumerate(CLASSES):
        phrases = [f"red {name}", f"{name} at night", f"big {name} asleep"]
        first, second = e(f"a photo of a {name}"), e(f"my {name}.")
        expected = [e(f"a photo of a {phrase}") - first for phrase in phrases]
        check(bank.deltas[label], expected + [e(f"my {phrase}.") - second for phrase in phrases])
        check(bank.class_embeddings[[label]], [(first + second) / 2])
    check(bank.attribute_embeddings, [e("red"), e("at night"), e("big asleep")])
    assert bank.variant_attributes.tolist() == [0, 1, 2, 0, 1, 2]
    assert (list(bank.templates), list(bank.attributes)) == (SMALL["templates"], SMALL["attributes"])
    assert bank.path == bank_path(CLASSES, **settings)


def test_building_neither_touches_nor_heeds_the_callers_state(settings, tmp_path):
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        bank = load_bank(CLASSES, **settings)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(bank.deltas, load_bank(CLASSES, **settings | {"cache_dir": tmp_path}).deltas)


def test_everything_that_determines_a_bank_changes_its_path():
    paths = [
        bank_path(CLASSES),
        bank_path(CLASSES[::-1]),
        bank_path(CLASSES, encoder="bert"),
        bank_path(CLASSES, encoder="ViT-B-32-quickgelu:laion400m_e32"),
        bank_path(CLASSES, templates="full"),
        bank_path(CLASSES, attributes=["red", "big"]),
        bank_path(CLASSES, attributes=["big", "red"]),
    ]
    assert len(set(paths)) == len(paths)
    assert bank_path(CLASSES, encoder="ViT-B-32-quickgelu:openai") == paths[0]


def test_a_local_model_counts_by_its_content(model_folder, tmp_path):
    copy = shutil.copytree(model_folder, tmp_path / "copy")
    original = bank_path(CLASSES, encoder=str(model_folder))
    assert bank_path(CLASSES, encoder=str(copy)) == original
    weights = copy / "model.safetensors"
    as_file = bank_path(CLASSES, encoder=f"ViT-B-32:{weights}")
    weights.write_bytes(weights.read_bytes()[:-4] + b"else")
    assert bank_path(CLASSES, encoder=str(copy)) != original
    assert bank_path(CLASSES, encoder=f"ViT-B-32:{weights}") != as_file


def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.delenv("TDMA_SCALE_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert bank_path(CLASSES).parent == tmp_path / "tdma_scale" / "banks"
    monkeypatch.setenv("TDMA_SCALE_CACHE", str(tmp_path / "ours"))
    assert bank_path(CLASSES).parent == tmp_path / "ours" / "banks"
    assert bank_path(CLASSES, cache_dir=tmp_path).parent == tmp_path / "banks"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-10],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b"[3,6,128]", b"[6,3,128]"),
    ],
    ids=["empty", "truncated", "one bit", "shape"],
)
def test_a_damaged_file_is_rebuilt(settings, damage):
    bank = load_bank(CLASSES, **settings)
    bank.path.write_bytes(damage(bank.path.read_bytes()))
    assert torch.equal(load_bank(CLASSES, **settings).deltas, bank.deltas)


def test_another_banks_file_is_not_taken(settings):
    bank = load_bank(CLASSES, **settings)
    shutil.copy(bank.path, bank_path(CLASSES[::-1], **settings))
    torch.testing.assert_close(load_bank(CLASSES[::-1], **settings).deltas, bank.deltas.flip(0))


def test_a_full_disk_leaves_no_bank(settings):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write the Δ bank"):
            load_bank(CLASSES, **settings, show_progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.suffix for file in bank_path(CLASSES, **settings).parent.iterdir()} <= {".lock"}


def test_others_may_read_a_bank_if_the_umask_lets_them(settings):
    umask = os.umask(0o002)
    try:
        assert load_bank(CLASSES, **settings).path.stat().st_mode & 0o777 == 0o664
    finally:
        os.umask(umask)


def test_a_bank_larger_than_memory_is_refused():
    with pytest.raises(UserError, match="Use fewer templates or attributes"):
        build._empty_bank(4096, 4096, 2**20)


def test_a_built_bank_needs_no_encoder_library_and_no_network(settings):
    settings["encoder"] = TINY_BERT
    expected = load_bank(CLASSES, **settings).deltas[2, 5].tolist()
    code = f"""
import sys
events = set()
sys.addaudithook(lambda event, arguments: events.add(event))
{loading_code(settings)}
assert bank.deltas[2, 5].tolist() == {expected}
assert not events & {{"socket.connect", "socket.getaddrinfo"}}
assert not sys.modules.keys() & {{"open_clip", "transformers", "huggingface_hub"}}
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_when_the_builder_is_killed_exactly_one_waiter_takes_over(settings):
    processes = []

    def start_and_wait_for(remark):
        command = [sys.executable, "-c", f"{loading_code(settings)}; print(bank.deltas.tolist())"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        processes.append(process)
        assert any(remark in line for line in process.stderr)
        return process

    path = bank_path(CLASSES, **settings)
    try:
        builder = start_and_wait_for("Loading the text encoder")
        builder.send_signal(signal.SIGSTOP)
        half_written = path.with_name(f".{path.stem}.partial")
        half_written.mkdir()
        (half_written / ".tmp1234").write_bytes(b"half")
        waiters = [start_and_wait_for("Waiting") for _ in range(2)]
        builder.kill()
        outputs, remarks = zip(*(waiter.communicate(timeout=300) for waiter in waiters), strict=True)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert [waiter.returncode for waiter in waiters] == [0, 0]
    assert sorted("Loading the text encoder" in text for text in remarks) == [False, True]
    assert set(outputs) == {f"{load_bank(CLASSES, **settings).deltas.tolist()}\n"}
    assert [file for file in path.parent.iterdir() if file.suffix != ".lock"] == [path]
