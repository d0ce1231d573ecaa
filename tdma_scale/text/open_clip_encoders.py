"""Text towers of open_clip models. An embedding is what `encode_text` gives."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import hf_hub_download
from open_clip.factory import _find_checkpoint_in_dir, load_state_dict
from open_clip.model import _build_text_tower
from open_clip.pretrained import download_pretrained_from_hf
from open_clip.tokenizer import canonicalize_text
from tokenizers import Tokenizer
from torch import Tensor

from tdma_scale.errors import UserError
from tdma_scale.text.encoder import TextEncoder, unknown_token
from tdma_scale.text.encoder_name import CHOICES, EncoderName
from tdma_scale.text.trie import additive_mask, run_sharing_prefixes

TOKENIZER = "tokenizer.json"
# A text tower with no other setting is CLIP's own: causal, and read at the last token.
_CLASSIC_SETTINGS = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}


def is_architecture(name: str) -> bool:
    return name.replace("/", "-") in open_clip.list_models()


def load_open_clip(name: EncoderName, device: torch.device) -> TextEncoder:
    model, checkpoint, quick_gelu = _locate(name)
    config = open_clip.get_model_config(model)
    if "trust_remote_code" in json.dumps(config):
        raise UserError(f"The text encoder {name} asks to run code of its own, which is never done.")
    quick_gelu = quick_gelu or config.get("quick_gelu", False)
    settings = config.get("text_cfg")
    if settings and "siglip2" in settings.get("hf_tokenizer_name", "").lower():
        with torch.device("meta"):  # its table of words alone would take seconds to fill at random
            tower = _build_text_tower(config["embed_dim"], settings, quick_gelu)
        stored = load_state_dict(checkpoint, weights_only=True)
        tower.load_state_dict({key: stored[f"text.{key}"] for key in tower.state_dict()}, assign=True)
        in_folder = model.startswith("local-dir:") and Path(model.removeprefix("local-dir:"), TOKENIZER)
        return Siglip2TextTower(
            tower, in_folder or hf_hub_download(settings["hf_tokenizer_name"], TOKENIZER), device
        )
    tokenizer = open_clip.get_tokenizer(model)
    if settings and set(settings) <= _CLASSIC_SETTINGS and isinstance(tokenizer, open_clip.SimpleTokenizer):
        tower = _build_text_tower(config["embed_dim"], settings, quick_gelu)
        # safetensors maps the file, so the image tower's weights are never read.
        stored = load_state_dict(checkpoint, weights_only=True)
        weights = {key.removeprefix("text."): value for key, value in stored.items()}
        if weights.keys() >= tower.state_dict().keys():
            tower.load_state_dict({key: weights[key] for key in tower.state_dict()})
            return ClipTextTower(tower, tokenizer, device)
    whole = open_clip.create_model(
        model,
        pretrained=checkpoint if ":" not in model else None,
        force_quick_gelu=quick_gelu,
        require_pretrained=True,
        weights_only=True,
    )
    return WholeOpenClipModel(whole, tokenizer, device)


def _locate(name: EncoderName) -> tuple[str, str, bool]:
    """The model's name in open_clip, its weights' file, and whether they were trained with QuickGELU."""
    if name.model.startswith("hf-hub:"):
        return name.model, download_pretrained_from_hf(name.model.removeprefix("hf-hub:")), False
    if name.model.startswith("local-dir:"):
        checkpoint = _find_checkpoint_in_dir(Path(name.model.removeprefix("local-dir:")))
        if checkpoint is None:
            raise UserError(f"The text encoder's folder {name.local} holds no weights.")
        return name.model, checkpoint, False
    if not is_architecture(name.model):
        raise UserError(f"open_clip has no architecture named {name.model!r}. {CHOICES}")
    model = name.model.replace("/", "-")
    if name.local:
        return model, name.weights, False
    pretrained = open_clip.get_pretrained_cfg(model, name.weights or "openai")
    if not pretrained:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(model)) or "none"
        raise UserError(
            f"The text encoder {name} names no weights that exist. Write {model}:WEIGHTS, "
            f"with a file or one of this architecture's tags: {tags}."
        )
    # open_clip itself only warns when the architecture's activation is not that of the weights.
    return model, open_clip.download_pretrained(pretrained), pretrained.get("quick_gelu", False)


class ClipTextTower(TextEncoder):
    """CLIP's causal text tower alone, run once for each distinct prefix."""

    def __init__(self, tower: Any, tokenizer: Any, device: torch.device) -> None:
        super().__init__(device, tower.context_length)
        self.tower = tower.eval().to(device)
        self.tokenizer = tokenizer

    def _tokenize(self, prompts: Sequence[str]) -> list[list[int]]:
        start, end = self.tokenizer.sot_token_id, self.tokenizer.eot_token_id
        return [[start, *self.tokenizer.encode(prompt), end] for prompt in prompts]

    def _embed(self, prompts: Sequence[str], tokens: list[list[int]]) -> Tensor:
        states = run_sharing_prefixes(self._states, tokens, self.device, self.batch_tokens)
        embeddings: Tensor = self.tower.ln_final(states) @ self.tower.text_projection
        return embeddings

    def _states(self, tokens: Tensor, positions: Tensor, visible: Tensor) -> Any:
        inputs = self.tower.token_embedding(tokens) + self.tower.positional_embedding[positions]
        mask = additive_mask(visible).repeat_interleave(self.tower.heads, dim=0)
        return self.tower.transformer(inputs, attn_mask=mask)


class Siglip2TextTower(TextEncoder):
    """Its repository has no `config.json`, on which open_clip's tokenizer can fail."""

    def __init__(self, tower: Any, tokenizer: str | Path, device: torch.device) -> None:
        super().__init__(device, tower.context_length)
        self.tower = tower.eval().to(device, torch.float32)
        self.tokenizer = Tokenizer.from_file(str(tokenizer))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def _tokenize(self, prompts: Sequence[str]) -> list[list[int]]:
        return [self.tokenizer.encode(canonicalize_text(prompt)).ids for prompt in prompts]

    def _embed(self, prompts: Sequence[str], tokens: list[list[int]]) -> Tensor:
        return self._run_unpadded(
            self.tower, [row + [0] * (self.context_length - len(row)) for row in tokens]
        )


class WholeOpenClipModel(TextEncoder):
    """Any other model, run as open_clip runs it: SigLIP's and CoCa's embeddings depend on the padding."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        wrapped = getattr(tokenizer, "tokenizer", None)
        super().__init__(device, tokenizer.context_length, unknown_token(wrapped))
        model.visual = None
        self.model = model.eval().to(device)
        self.tokenizer = tokenizer

    def _tokenize(self, prompts: Sequence[str]) -> list[list[int]]:
        return [self.tokenizer.encode(prompt, add_special_tokens=True) for prompt in prompts]

    def _embed(self, prompts: Sequence[str], tokens: list[list[int]]) -> Tensor:
        padded = self.tokenizer(list(prompts)).to(self.device)
        batches = padded.split(max(1, self.batch_tokens // self.context_length))
        return torch.cat([self.model.encode_text(batch, normalize=False) for batch in batches])
