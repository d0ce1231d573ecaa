"""All that is particular to DeepSpeed. The launcher picks the ZeRO level; the recipe decides the rest."""

import os
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from tdma_scale.errors import UserError


def requested() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def prepare_process(on_gpu: bool) -> None:
    if find_spec("deepspeed") is None:
        raise UserError("DeepSpeed is not installed. Install this package with its `deepspeed` extra.")
    # ZeRO-3's partitioned construction would leave no whole model to evaluate and save.
    os.environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = "false"
    if not on_gpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
        os.environ.pop("ACCELERATE_USE_CPU", None)  # with it, Accelerate silently drops DeepSpeed
        import deepspeed

        # gloo does the same work without a compiler, and notices a dead peer.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def load_models_whole() -> None:
    """Under ZeRO-3, Accelerate tells transformers to share out each model that it loads, whatever the flag.

    One rank alone loads the text encoder and the backbone, and it would wait for the others for ever.
    """
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()


def configure(accelerator: Any, rows: int, accumulation: int, clip_norm: float) -> None:
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    for owned in ("optimizer", "scheduler"):
        if owned in config:
            raise UserError(f"Remove `{owned}` from the DeepSpeed config: the recipe sets it.")
    config.update(
        train_micro_batch_size_per_gpu=rows,
        gradient_accumulation_steps=accumulation,
        train_batch_size=rows * accumulation * accelerator.num_processes,
        gradient_clipping=clip_norm,  # left out, it would be 1.0
        # DeepSpeed's half-precision modes cast BatchNorm too. Autocast inside the model does not.
        bf16={"enabled": False},
        fp16={"enabled": False},
    )
    zero = config["zero_optimization"]
    for key in ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"):
        if zero.get(key, "auto") == "auto":
            zero[key] = 2**23  # the defaults are sized for language models and take gigabytes
    if zero.get("stage3_param_persistence_threshold") == "auto":
        del zero["stage3_param_persistence_threshold"]


def gather_together(module: nn.Module) -> None:
    """Have ZeRO-3 gather all weights inside a module for its forward, since it multiplies them together."""
    from deepspeed.runtime.zero import register_external_parameter

    for parameter in module.parameters():
        register_external_parameter(module, parameter)


def whole_weight(parameter: nn.Parameter) -> Tensor:
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(parameter):
        return parameter.detach().to("cpu", copy=True)


def whole_state(parameter: nn.Parameter, key: str) -> Tensor:
    from deepspeed.utils import safe_get_full_optimizer_state

    state: Tensor = safe_get_full_optimizer_state(parameter, key)
    return state


def set_state(parameter: nn.Parameter, key: str, value: Tensor) -> None:
    from deepspeed.utils import safe_set_full_optimizer_state
    from torch.distributed import get_world_size

    # ZeRO-3 cuts a parameter into equal parts, so the last part needs padding.
    padded = nn.functional.pad(value.flatten(), (0, -value.numel() % get_world_size()))
    safe_set_full_optimizer_state(parameter, padded, key)
