"""transformers models as text encoders, pooled as the paper's authors pool BERT and GPT-2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from tdma_scale.errors import UserError
from tdma_scale.text.encoder import TextEncoder, unknown_token
from tdma_scale.text.encoder_name import CHOICES
from tdma_scale.text.trie import additive_mask, run_sharing_prefixes


def load_transformers(name: str, device: torch.device) -> TextEncoder:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    model, loading = AutoModel.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",  # a config could otherwise name a kernel to download
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    # transformers fills missing weights with random numbers. The pooler is never used.
    missing = sorted(key for key in loading["missing_keys"] if not key.startswith(("pooler.", "decoder.")))
    if missing:
        raise UserError(f"The text encoder {name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if config.model_type != "clip" and (
        model.main_input_name != "input_ids" or hasattr(config, "vision_config")
    ):
        raise UserError(f"{name} is a {config.model_type} model, not a text encoder. {CHOICES}")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"The text encoder {name} has no vocabulary. Save its tokenizer beside it.")
    if config.is_encoder_decoder:
        model = model.get_encoder()
    return (Gpt2 if config.model_type == "gpt2" else TransformersModel)(model, tokenizer, device)


class TransformersModel(TextEncoder):
    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", -1)
        longest = min(limit for limit in (positions, tokenizer.model_max_length) if limit > 0)
        super().__init__(device, longest, unknown_token(tokenizer))
        self.model = model.eval().to(device)
        self.model.config.use_cache = False
        self.tokenizer = tokenizer
        self.causal = any(getattr(module, "is_causal", False) for module in model.modules())

    def _tokenize(self, prompts: Sequence[str]) -> list[list[int]]:
        tokens: list[list[int]] = self.tokenizer(list(prompts), truncation=False, verbose=False).input_ids
        return tokens

    def _embed(self, prompts: Sequence[str], tokens: list[list[int]]) -> Tensor:
        return self._run_unpadded(self._pooled, tokens)

    def _pooled(self, tokens: Tensor) -> Any:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.model.config.model_type == "clip":
            return self.model.text_projection(self.model.text_model(**inputs).pooler_output)
        if self.causal:
            return self.model(**inputs).last_hidden_state.mean(1)
        layers = self.model(**inputs, output_hidden_states=True).hidden_states[1:]  # 0 is the input
        return torch.stack([layer.mean(1) for layer in layers]).mean(0)


class Gpt2(TransformersModel):
    """Run once for each distinct prefix. Other causal models differ in how they take positions and masks."""

    def _embed(self, prompts: Sequence[str], tokens: list[list[int]]) -> Tensor:
        return run_sharing_prefixes(self._means_so_far, tokens, self.device, self.batch_tokens)

    def _means_so_far(self, tokens: Tensor, positions: Tensor, visible: Tensor) -> Any:
        mask = additive_mask(visible)[:, None]
        states = self.model(input_ids=tokens, position_ids=positions, attention_mask=mask).last_hidden_state
        return visible.float() @ states / (positions[..., None] + 1)
