"""Loads a text encoder with the library that its name points to, running none of the model's own code."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tdma_scale.errors import UserError
from tdma_scale.text.encoder import TextEncoder
from tdma_scale.text.encoder_name import CHOICES, EncoderName


def load_encoder(name: EncoderName, device: torch.device) -> TextEncoder:
    try:
        # Building a model draws random numbers, and a run must not depend on whether its bank was cached.
        with torch.random.fork_rng(devices=[]), _transformers_unattended():
            if _is_open_clip(name):
                from tdma_scale.text.open_clip_encoders import load_open_clip

                return load_open_clip(name, device)
            from tdma_scale.text.transformers_encoders import load_transformers

            return load_transformers(name.model, device)
    except UserError:
        raise
    except Exception as error:  # the hub, both libraries and each file format have errors of their own
        raise UserError(f"Cannot load the text encoder {name}: {_explain(error)}") from error


def _is_open_clip(name: EncoderName) -> bool:
    if name.weights or name.model.startswith(("hf-hub:", "local-dir:")):
        return True
    if name.local or ("/" in name.model and not name.model.startswith("ViT-")):
        return False
    from tdma_scale.text.open_clip_encoders import is_architecture

    return is_architecture(name.model)


def _explain(error: Exception) -> str:
    message = str(error).strip() or type(error).__name__
    # The libraries' own advice in these two cases is to switch the protection off.
    if "trust_remote_code" in message or "weights_only" in message:
        return "its files hold more than weights and settings, and a model's own code is never run."
    return (
        f"{message.splitlines()[0]}\n{CHOICES} On a machine with no network, copy in a bank that "
        "`tdma-scale embed` built elsewhere."
    )


@contextmanager
def _transformers_unattended() -> Iterator[None]:
    """No loading reports, and no offer to run a model's code, which open_clip's calls would bring up."""
    from transformers import dynamic_module_utils
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    wait_for_consent = dynamic_module_utils.TIME_OUT_REMOTE_CODE
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
    try:
        yield
    finally:
        dynamic_module_utils.TIME_OUT_REMOTE_CODE = wait_for_consent
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
