"""The step under DeepSpeed, which cuts weights and optimizer state into flat parts, one for each rank."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor, nn

from tdma_scale.data.pipeline import Batch
from tdma_scale.engine.launch import deepspeed_config
from tdma_scale.engine.step.stepper import Stepper, on_host
from tdma_scale.runs.checkpoints import Tensors


class ZeroStepper(Stepper):
    def restore(self, first: Sequence[Batch], saved: Mapping[str, Any]) -> None:
        if not self._level:
            self._restore_state(saved)
        elif any(saved.get("state", {}).values()):
            self._allocate_state(first, saved["state"])
            for name, parameter in self._trained.items():
                for key in self._elementwise_keys():
                    value = saved["state"].get(name, {}).get(key)
                    if value is not None:  # one that the loss never reached has none
                        self._set_state(parameter, key, value)
            self._restore_group_numbers(saved)

    def weights(self) -> Tensors:
        weights = {}
        for name, tensor in self.objective.state_dict(keep_vars=True).items():
            with deepspeed.zero.GatheredParameters([tensor]):
                weights[name] = on_host(tensor)
        return weights

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        with deepspeed.zero.GatheredParameters(list(self.objective.parameters()), modifier_rank=0):
            yield
            # The optimizer steps a copy of its own, which would undo a change.
            for parameter in self._trained.values():
                if self._level == 3:
                    fragments.safe_set_local_fp32_param(parameter, self._own_part(parameter.detach()))
                else:
                    fragments.safe_set_full_fp32_param(parameter, parameter.detach())

    def optimizer_state(self) -> dict[str, Any]:
        if not self._level:
            return super().optimizer_state()
        self._link_state()
        keys, state = self._elementwise_keys(), {}
        for name, parameter in self._trained.items():
            state[name] = {
                key: on_host(
                    fragments.safe_get_full_optimizer_state(parameter, key) if key in keys else value
                )
                if isinstance(value, Tensor)
                else value
                for key, value in self._flat_state().items()
            }
        return {"state": state, "param_groups": self._group_numbers()}

    def close(self) -> None:
        self._plugin.deepspeed_config = self._plugin.hf_ds_config.config = self._launchers_config
        super().close()

    def _arrange(self) -> None:
        """Weights lie flat in ZeRO's buffers. Convolutions follow their input, which is channels-last."""
        schedule, world = self._schedule, self._processes.world
        self._plugin = self._accelerator.state.deepspeed_plugin
        self._level, self._launchers_config = self._plugin.zero_stage, self._plugin.deepspeed_config
        rows = math.ceil(schedule.batch_size / (world * schedule.accumulation))
        self._plugin.deepspeed_config = self._plugin.hf_ds_config.config = deepspeed_config.for_stage(
            copy.deepcopy(self._launchers_config),
            rows,
            schedule.accumulation,
            world,
            schedule.stage.clip_norm,
        )
        self.objective.to(memory_format=torch.contiguous_format)
        # The loss multiplies its parts' weights together, so ZeRO-3 must gather them all for its forward.
        for parameter in self.objective.loss.parameters():
            deepspeed.zero.register_external_parameter(self.objective.loss, parameter)
        if self._compiled:
            self.objective.compile(dynamic=False)

    def _without_all_reduce(self) -> AbstractContextManager[None]:
        return nullcontext()  # the engine knows which micro-batch is the last

    def _update(self) -> None:
        """The engine has clipped and stepped, in the last backward pass."""

    def _flat_state(self) -> dict[str, Any]:
        return next((entries for entries in self._optimizer.state.values() if entries), {})

    def _elementwise_keys(self) -> list[str]:
        return [key for key, value in self._flat_state().items() if isinstance(value, Tensor) and value.ndim]

    def _allocate_state(self, first: Sequence[Batch], state: Mapping[str, dict[str, Any]]) -> None:
        """ZeRO links its parts to the optimizer's state in a step, so it takes one that only allocates."""
        optimizer = self._optimizer
        pattern = max(
            state.values(), key=lambda entries: sum(getattr(one, "ndim", 0) for one in entries.values())
        )

        def allocate() -> None:
            for group in optimizer.param_groups:
                for flat in group["params"]:
                    entries = optimizer.state[flat]
                    for key, value in pattern.items():
                        if not isinstance(value, Tensor):
                            entries[key] = value
                        elif value.ndim:
                            entries[key] = torch.zeros_like(flat)
                        else:
                            entries[key] = value.to(flat.device if group.get("fused") else "cpu", copy=True)

        optimizer.step = allocate
        try:
            self._idle_pass(first)
        finally:
            del optimizer.step
        self._link_state()

    def _link_state(self) -> None:
        """ZeRO 1 and 2 link all groups after stepping the first, when the others have no state yet."""
        if self._level < 3:
            for parameters, group in zip(
                self._module.optimizer.bit16_groups, self._optimizer.param_groups, strict=True
            ):
                fragments.lazy_init_hp_params_optimizer_state(
                    parameters, *group["params"], self._optimizer.state
                )

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        if self._level == 3:
            fragments.safe_set_local_optimizer_state(parameter, self._own_part(value), key)
        else:
            fragments.safe_set_full_optimizer_state(parameter, value, key)

    def _own_part(self, whole: Tensor) -> Tensor:
        """ZeRO-3 pads a parameter until it cuts into equal parts."""
        world = self._processes.world
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % world))
        return padded.view(world, -1)[self._processes.rank]
