"""DeepSpeed's settings. The launcher picks how ZeRO shares memory; the recipe decides what is computed."""

import os
from importlib.util import find_spec
from typing import Any

from tdma_scale.errors import UserError
from tdma_scale.terminal import remarks

# Keys that change only memory, speed or logs. Any other could change the arithmetic, and is refused.
_HARMLESS = """
    zero_optimization steps_per_print wall_clock_breakdown memory_breakdown dump_state timers comms_logger
    flops_profiler tensorboard wandb csv_monitor comet checkpoint activation_checkpointing aio
    disable_allgather prescale_gradients gradient_predivide_factor zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer
"""
_HARMLESS_IN_ZERO = """
    stage contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size allgather_partitions
    allgather_bucket_size allgather_sequential use_multi_rank_bucket_allreduce round_robin_gradients
    sub_group_size offload_optimizer offload_param cpu_offload cpu_offload_param cpu_offload_use_pin_memory
    prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance module_granularity_threshold use_all_reduce_for_fetch_params
    gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save memory_efficient_linear
    ignore_unused_parameters load_from_fp32_weights elastic_checkpoint log_trace_cache_warnings
    enable_sanity_checks
"""
# The recipe's key that takes each one's place.
_THE_RECIPES = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "device_batch",
    "gradient_accumulation_steps": "device_batch",
    "gradient_clipping": "clip_norm",
    "bf16": "precision",
    "fp16": "precision",
}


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


def adopt(accelerator: Any) -> None:
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    # Under ZeRO-3, Accelerate tells transformers to share out each model that it loads, whatever the flag.
    # One rank alone loads the text encoder and the backbone, and it would wait for the others for ever.
    unset_hf_deepspeed_config()
    overruled = check(accelerator.state.deepspeed_plugin.deepspeed_config)
    if overruled and accelerator.is_main_process:
        listed = ", ".join(f"{key} (see {_THE_RECIPES[key]})" for key in overruled)
        remarks.print(f"The recipe takes the place of these keys of the DeepSpeed config: {listed}.")


def check(config: dict[str, Any]) -> list[str]:
    """Refuse what would make the run differ from the recipe. Returns the keys that the recipe overrules."""
    zero = config.get("zero_optimization", {})
    refused = [
        key for key in config if _is_on(config[key]) and key not in (*_HARMLESS.split(), *_THE_RECIPES)
    ]
    refused += [
        f"zero_optimization.{key}"
        for key, value in zero.items()
        if _is_on(value) and key.removeprefix("stage3_") not in _HARMLESS_IN_ZERO.split()
    ]
    for key in ("offload_optimizer", "offload_param"):
        if (zero.get(key) or {}).get("device") == "nvme":
            refused.append(f"zero_optimization.{key}.device: nvme")
    if refused:
        raise UserError(
            f"Remove {', '.join(refused)} from the DeepSpeed config. The recipe sets the optimizer, the "
            "schedule and the precision, and DeepSpeed may only choose how ZeRO shares GPU and CPU memory."
        )
    usual = {"gradient_accumulation_steps": 1}  # which Accelerate writes by itself
    return [key for key in _THE_RECIPES if _is_on(config.get(key)) and config[key] != usual.get(key)]


def for_stage(
    config: dict[str, Any], rows: int, accumulation: int, world: int, clip_norm: float
) -> dict[str, Any]:
    zero = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
    # The default buckets are sized for language models and take gigabytes.
    buckets = dict.fromkeys(
        ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 2**23
    )
    return config | {
        "zero_optimization": buckets | zero,
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": accumulation,
        "train_batch_size": rows * accumulation * world,
        "gradient_clipping": clip_norm,  # left out, it would be 1.0
        # DeepSpeed's half-precision modes cast BatchNorm too. Autocast inside the model does not.
        "bf16": {"enabled": False},
        "fp16": {"enabled": False},
        # Or, with an offloaded optimizer, Accelerate puts DeepSpeed's Adam in the place of the recipe's.
        "zero_force_ds_cpu_optimizer": False,
    }


def _is_on(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_on(value.get("enabled", bool(value)))
    return bool(value) and value != "auto"
