"""What every text encoder does: refuse prompts that it cannot read whole, and embed the rest."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdma_scale.errors import UserError


class TextEncoder(ABC):
    def __init__(self, device: torch.device, context_length: int, unknown_token: int | None = None) -> None:
        self.device = device
        self.context_length = context_length
        self.unknown_token = unknown_token
        self.batch_tokens = 512 if device.type == "cpu" else 16384  # small enough for a CPU's caches

    @abstractmethod
    def _tokenize(self, prompts: Sequence[str]) -> list[list[int]]:
        """With the special tokens, neither cut nor padded."""

    @abstractmethod
    def _embed(self, prompts: Sequence[str], tokens: list[list[int]]) -> Tensor: ...

    def checked_tokens(self, prompts: Sequence[str]) -> list[list[int]]:
        tokens = self._tokenize(prompts)
        for prompt, row in zip(prompts, tokens, strict=True):
            if len(row) > self.context_length:
                shown = prompt if len(prompt) <= 200 else f"{prompt[:100]} … {prompt[-100:]}"
                raise UserError(
                    f"The prompt {shown!r} has {len(row)} tokens, and the text encoder reads at most "
                    f"{self.context_length}. Shorten its template, attribute or class name."
                )
            if not row or self.unknown_token in row:
                raise UserError(
                    f"The text encoder's vocabulary cannot spell {prompt!r}. Choose an encoder that knows "
                    "this script (such as google-bert/bert-base-multilingual-cased), or reword it "
                    "(for class names, with `tdma-scale shard --class-names FILE`)."
                )
        return tokens

    def encode(self, prompts: Sequence[str]) -> Tensor:
        """[prompts, text_dim] in float32 on the CPU, not normalised."""
        tokens = self.checked_tokens(prompts)
        with torch.autocast(self.device.type, enabled=False), torch.no_grad():
            return self._embed(prompts, tokens).cpu()

    def _run_unpadded(self, model: Callable[[Tensor], Tensor], tokens: list[list[int]]) -> Tensor:
        """Runs prompts of equal length together, so that no work goes into padding."""
        by_length = defaultdict(list)
        for index, row in enumerate(tokens):
            by_length[len(row)].append(index)
        outputs, owners = [], []
        for length, indices in by_length.items():
            rows = torch.tensor([tokens[index] for index in indices], device=self.device)
            outputs += [model(batch) for batch in rows.split(max(1, self.batch_tokens // length))]
            owners += indices
        return torch.cat(outputs)[torch.tensor(owners).argsort()]


def unknown_token(tokenizer: Any) -> int | None:
    """A transformers tokenizer's mark for text it cannot spell. Byte-level ones just name their end token."""
    unknown: int | None = getattr(tokenizer, "unk_token_id", None)
    return None if unknown == getattr(tokenizer, "eos_token_id", None) else unknown
