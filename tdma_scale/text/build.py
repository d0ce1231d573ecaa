"""Computes a bank's tensors: Δ = e(variant prompt) − e(plain prompt)."""

import os
from collections.abc import Generator
from contextlib import closing

import torch
from torch import Tensor

from tdma_scale.errors import UserError
from tdma_scale.terminal import progress_bar
from tdma_scale.text.encoder import TextEncoder
from tdma_scale.text.prompts import SLOT, Prompts

PROMPTS_AT_ONCE = 2048  # bounds what is held beside the bank


def build_tensors(prompts: Prompts, encoder: TextEncoder, show_progress: bool = False) -> dict[str, Tensor]:
    classes, attributes = len(prompts.class_texts), len(prompts.attributes)
    forms = [prompts.variant_form(variant) for variant in range(prompts.variants)]
    # Prompts that the encoder cannot read should show now, not an hour in.
    encoder.checked_tokens(prompts.class_texts)
    longest = max(prompts.class_texts, key=lambda text: len(text.encode()))
    encoder.checked_tokens([form.replace(SLOT, longest) for form in forms or prompts.templates])

    # Without attributes there is still a width to find.
    attribute_embeddings = encoder.encode(prompts.attribute_words() or [longest])[:attributes]
    deltas = _empty_bank(classes, prompts.variants, attribute_embeddings.shape[1])
    class_embeddings = deltas.new_zeros(classes, deltas.shape[2])
    variants = [range(at * attributes, (at + 1) * attributes) for at in range(len(prompts.templates))]
    in_turn = [
        form
        for template, own in zip(prompts.templates, variants, strict=True)
        for form in (template, *(forms[variant] for variant in own))
    ]
    with closing(_embeddings(prompts, in_turn, encoder, show_progress)) as embeddings:
        for own in variants:
            plain = next(embeddings)
            class_embeddings += plain / len(prompts.templates)
            for variant in own:
                deltas[:, variant] = next(embeddings) - plain
    return {
        "deltas": deltas,
        "class_embeddings": class_embeddings,
        "attribute_embeddings": attribute_embeddings,
    }


def _embeddings(
    prompts: Prompts, forms: list[str], encoder: TextEncoder, show_progress: bool
) -> Generator[Tensor, None, None]:
    """[classes, text_dim] for each form. Many go through the encoder together, to share their prefixes."""
    classes = len(prompts.class_texts)
    step = max(1, PROMPTS_AT_ONCE // classes)
    with progress_bar(show_progress) as progress:
        task = progress.add_task("Building the Δ bank", total=classes * len(forms))
        for start in range(0, len(forms), step):
            embeddings = encoder.encode(prompts.fill(forms[start : start + step]))
            if not embeddings.isfinite().all():
                raise UserError("The text encoder gives NaN or infinity, so its weights are damaged.")
            progress.advance(task, len(embeddings))
            yield from embeddings.unflatten(0, (classes, -1)).unbind(1)


def _empty_bank(classes: int, variants: int, text_dim: int) -> Tensor:
    needed = 4 * classes * variants * text_dim
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise UserError(
            f"A bank of {classes:,} classes × {variants:,} variants × {text_dim:,} takes "
            f"{needed / 2**30:.1f} GiB, and this machine has {memory / 2**30:.1f} GiB of memory. "
            "Use fewer templates or attributes."
        )
    return torch.empty(classes, variants, text_dim, dtype=torch.float32)
