"""Each encoder against its library's plain use, one prompt at a time."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import open_clip
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tdma_scale.errors import UserError
from tdma_scale.text.encoder_name import parse_encoder
from tdma_scale.text.load_encoder import load_encoder
from tdma_scale.text.open_clip_encoders import ClipTextTower, WholeOpenClipModel

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
PROMPTS = ["a photo of a red bull", "red", "a photo of a red bull at night", "a photo of a café!", "red"]
CLIP_SETTINGS = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2}


def load(name):
    return load_encoder(parse_encoder(str(name)), torch.device("cpu"))


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected.detach(), atol=5e-5, rtol=1e-5)


def one_by_one(name, pool, prompts=PROMPTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()
    return torch.cat([pool(model, tokenizer(prompt, return_tensors="pt").input_ids) for prompt in prompts])


def mean_of_all_layers(model, tokens):
    return torch.cat(model(tokens, output_hidden_states=True).hidden_states[1:], dim=1).mean(1)


def mean_of_last_layer(model, tokens):
    return model(tokens).last_hidden_state.mean(1)


def save_open_clip(folder, **text_settings):
    vision = {"image_size": 8, "layers": 1, "width": 64, "patch_size": 8}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": CLIP_SETTINGS | text_settings}
    torch.manual_seed(0)
    model = open_clip.CustomTextCLIP(**config).eval()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config | {"custom_text": True}}))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model


@pytest.fixture(scope="module")
def clip():
    return load("clip")


@pytest.fixture
def bert_folder(tmp_path):
    for file in ("config.json", "model.safetensors", "vocab.txt"):
        shutil.copy(huggingface_hub.hf_hub_download(TINY_BERT, file), tmp_path)
    return tmp_path


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_clip_equals_encode_text(clip):
    # Enough prompts for several rows of the trie, with one that fills the context.
    prompts = [*PROMPTS, "一只猫", "red " * 75, *(f"a photo of {count} red bulls" for count in range(200))]
    compared = [*range(7), 100, 206]
    model = open_clip.create_model("ViT-B-32-quickgelu", pretrained="openai").eval()
    with torch.no_grad():
        expected = model.encode_text(open_clip.tokenize([prompts[index] for index in compared]))
    assert isinstance(clip, ClipTextTower)
    assert_same(clip.encode(prompts)[compared], expected)


@pytest.mark.parametrize(
    "name", ["ViT-B-32:openai", "ViT-B/32", "hf-hub:timm/vit_base_patch32_clip_224.openai"]
)
def test_openai_weights_get_their_activation_however_spelt(clip, name):
    assert_same(load(name).encode(PROMPTS), clip.encode(PROMPTS))


def test_one_token_too_many_is_refused(clip):
    with pytest.raises(UserError, match=r"78 tokens.*at most 77"):
        clip.encode(["red " * 76])


@pytest.mark.parametrize(
    ("settings", "kind"),
    [({}, ClipTextTower), ({"no_causal_mask": True, "pool_type": "last"}, WholeOpenClipModel)],
)
def test_an_open_clip_folder(tmp_path, settings, kind):
    model = save_open_clip(tmp_path, **settings)
    encoder = load(tmp_path)
    assert isinstance(encoder, kind)
    assert_same(encoder.encode(PROMPTS), model.encode_text(open_clip.tokenize(PROMPTS, 16)))
    with pytest.raises(UserError, match="at most 16"):
        encoder.encode(["red " * 15])


def test_an_open_clip_architecture_with_a_file_of_weights(clip):
    file = open_clip.download_pretrained(open_clip.get_pretrained_cfg("ViT-B-32", "openai"))
    assert_same(load(f"ViT-B-32-quickgelu:{file}").encode(PROMPTS), clip.encode(PROMPTS))


def test_siglip_2_is_its_text_tower_on_canonical_words_padded_with_zeros():
    encoder = load("hf-hub:timm/ViT-B-16-SigLIP2")
    tokens = torch.tensor([[235250, 2686, 1] + [0] * 61])  # "a photo", and the end
    assert_same(encoder.encode(["A  Photo!"]), encoder.tower(tokens))
    cat, kitten, truck = torch.nn.functional.normalize(encoder.encode(["a cat", "eine Katze", "a truck"]))
    assert cat @ kitten > cat @ truck + 0.03
    with pytest.raises(UserError, match="at most 64"):
        encoder.encode(["red " * 64])


def test_bert_is_the_mean_over_tokens_and_layers():
    assert_same(load(TINY_BERT).encode(PROMPTS), one_by_one(TINY_BERT, mean_of_all_layers))


def test_gpt2_is_the_mean_over_tokens_of_the_last_layer():
    prompts = [*PROMPTS, "一只猫"]
    expected = one_by_one("openai-community/gpt2", mean_of_last_layer, prompts)
    assert_same(load("gpt2").encode(prompts), expected)


@pytest.mark.parametrize("family", ["llama", "t5", "clip"])
def test_other_families_of_transformers_models(tmp_path, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_BERT)
    tower = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    text = tower | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.sep_token_id}
    settings, pool = {
        "llama": (text, mean_of_last_layer),
        "t5": (
            {"vocab_size": len(tokenizer), "d_model": 16, "d_ff": 16, "num_layers": 2},
            lambda model, tokens: mean_of_all_layers(model.encoder, tokens),
        ),
        "clip": (
            {"text_config": text, "vision_config": tower},
            lambda model, tokens: model.get_text_features(tokens).pooler_output,
        ),
    }[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_same(load(tmp_path).encode(PROMPTS), one_by_one(tmp_path, pool))


@pytest.mark.parametrize(
    ("prompt", "message"), [("a 🐂", "cannot spell 'a 🐂'"), ("red " * 511, "513 tokens")]
)
def test_prompts_that_bert_cannot_read_are_named(prompt, message):
    with pytest.raises(UserError, match=message):
        load(TINY_BERT).encode([prompt])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "empty"),
        ("./no/such/folder", "not a folder"),
        ("clpi", "Cannot load the text encoder clpi(.|\n)*Use clip, bert"),
        ("nobody/nothing", "Cannot load the text encoder nobody/nothing"),
        ("hf-hub:nobody/nothing", "Cannot load the text encoder hf-hub:nobody/nothing"),
        ("ViT-Q-32:openai", "no architecture"),
        ("ViT-B-32:opnai", "tags: openai"),
        ("ViT-H-14", "Write ViT-H-14:WEIGHTS"),
    ],
)
def test_unknown_and_unreachable_encoders(offline, name, message):
    with pytest.raises(UserError, match=message):
        load(name)


def test_missing_weights_are_not_made_up(bert_folder):
    weights = load_file(bert_folder / "model.safetensors")
    kept = {key: value.clone() for key, value in weights.items() if "layer.1." not in key}
    save_file(kept, bert_folder / "model.safetensors")
    with pytest.raises(UserError, match="lacks 16 of its weights"):
        load(bert_folder)


def test_a_folder_without_its_tokenizer(bert_folder):
    (bert_folder / "vocab.txt").unlink()
    with pytest.raises(UserError, match="tokenizer"):
        load(bert_folder)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("library", ["transformers", "open_clip"])
def test_a_pickle_is_not_run(bert_folder, library):
    if library == "open_clip":
        save_open_clip(bert_folder)
    for file in bert_folder.glob("*.safetensors"):
        file.unlink()
    torch.save({"weight": MakesFolder(bert_folder / "ran")}, bert_folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="code is never run"):
        load(bert_folder)
    assert not (bert_folder / "ran").exists()


@pytest.mark.parametrize("library", ["transformers", "open_clip"])
def test_a_models_own_code_is_neither_run_nor_offered(tmp_path, monkeypatch, library):
    monkeypatch.setattr("builtins.input", lambda question: "y")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(own))
    if library == "open_clip":
        save_open_clip(tmp_path)
        file = Path(tmp_path, "open_clip_config.json")
        config = json.loads(file.read_text())
        config["model_cfg"]["text_cfg"] = {"hf_model_name": str(tmp_path)}
        file.write_text(json.dumps(config))
    with pytest.raises(UserError, match="code is never run"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()
