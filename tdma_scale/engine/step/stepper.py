"""One optimizer step under any engine, and the engine's state in a form that every engine reads."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tdma_scale.data.pipeline import Batch
from tdma_scale.distributed.processes import Processes
from tdma_scale.engine.launch import zero
from tdma_scale.engine.step.objective import Objective
from tdma_scale.engine.step.schedule import Schedule
from tdma_scale.recipe.schema import Stage

Tensors = dict[str, Tensor]


def build_optimizer(objective: Objective, stage: Stage, fused: bool) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            own_rate = stage.backbone_lr if name.startswith("backbone.") else None
            # The published SGD protocols decay everything; AdamW's custom spares biases and norms.
            decays = stage.optimizer == "sgd" or parameter.ndim > 1
            settings = (stage.lr if own_rate is None else own_rate, stage.weight_decay * decays)
            groups.setdefault(settings, []).append(parameter)
    listed = [
        {"params": group, "peak_lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()
    ]
    if stage.optimizer == "adamw":
        return torch.optim.AdamW(listed, betas=(stage.momentum, 0.999), fused=fused)
    return torch.optim.SGD(listed, momentum=stage.momentum, nesterov=stage.nesterov, fused=fused)


class Stepper:
    """Trains a copy of `objective`, since DeepSpeed takes a module's parameters apart."""

    def __init__(
        self, objective: Objective, schedule: Schedule, processes: Processes, rows: int, compiled: bool
    ) -> None:
        self._schedule, self._processes, self._accelerator = schedule, processes, processes.accelerator
        self._deepspeed = processes.engine == "deepspeed"
        self._partitioned = self._deepspeed and self._accelerator.state.deepspeed_plugin.zero_stage > 0
        stage, augment = schedule.stage, objective.loss.augment
        shared = {id(augment.bank): augment.bank} if augment else {}
        self.objective = copy.deepcopy(objective, shared).to(processes.device)
        if self.objective.mixer:
            self.objective.mixer.attach(self.objective.backbone)

        self._accelerator.gradient_accumulation_steps = schedule.accumulation
        if self._deepspeed:
            zero.configure(self._accelerator, rows, schedule.accumulation, stage.clip_norm)
            zero.gather_together(self.objective.loss)
        else:
            self.objective.to(memory_format=torch.channels_last)
            if compiled:
                # A replayed CUDA graph overwrites the gradients that accumulation and DDP still hold.
                graphs = processes.device.type == "cuda" and processes.world == schedule.accumulation == 1
                self.objective.compile(mode="reduce-overhead" if graphs else None, dynamic=False)
        optimizer = build_optimizer(self.objective, stage, fused=processes.device.type in ("cpu", "cuda"))
        self._module, self._optimizer = self._accelerator.prepare(self.objective, optimizer)
        self._inner: Any = self._optimizer
        while hasattr(self._inner, "optimizer"):
            self._inner = self._inner.optimizer
        moments = {"adamw": ["exp_avg", "exp_avg_sq"], "sgd": ["momentum_buffer"] if stage.momentum else []}
        self._moments = [
            (f"{key}/{name}", parameter, key)
            for name, parameter in self.objective.named_parameters()
            for key in moments[stage.optimizer]
            if parameter.requires_grad
        ]

    def step(self, batches: Sequence[Batch], rate_factor: float) -> Tensor:
        """Take one step, and return this rank's sums of `objective.TOTALS`, still on the device."""
        accelerator, stage = self._accelerator, self._schedule.stage
        for group in self._inner.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor
        # Engines average over ranks and micro-batches. Every image must count 1 / batch_size.
        scale = self._processes.world * len(batches) / self._schedule.batch_size
        totals: list[Tensor] = []
        for batch in batches:
            accelerator.sync_gradients = last = batch is batches[-1]
            with nullcontext() if last or self._deepspeed else accelerator.no_sync(self._module):
                sums = self._module(batch.images, batch.labels, batch.positions, batch.weights)
                totals.append(sums.detach().double())
                accelerator.backward(scale * sums[0])  # under DeepSpeed, the last one also steps
        if stage.clip_norm and not self._deepspeed:
            accelerator.clip_grad_norm_(self.objective.parameters(), stage.clip_norm)
        # Accelerate's wrapper searches the disk for a package on each step, so it is used only for its work.
        optimizer = self._optimizer if self._deepspeed or accelerator.scaler else self._inner
        optimizer.step()
        optimizer.zero_grad()
        return sum(totals[1:], totals[0])

    @torch.no_grad()
    def restore(self, first: Sequence[Batch], moments: Mapping[str, Tensor], steps_taken: int) -> None:
        """Set the optimizer's state, which is zero where `moments` is empty.

        An idle step comes first. It makes ZeRO allocate that state, and DDP settle its buckets, whose
        layout decides the order of a sum: so a resumed run rounds exactly as an unbroken one.
        """
        buffers = [buffer.clone() for buffer in self.objective.buffers()]
        with torch.enable_grad():
            self.step([replace(batch, weights=0 * batch.weights) for batch in first], rate_factor=0)
        for buffer, before in zip(self.objective.buffers(), buffers, strict=True):
            buffer.copy_(before)
        for state in self._inner.state.values():
            if "step" in state:
                state["step"] = 0 * state["step"] + steps_taken
        for name, parameter, key in self._moments:
            shape = getattr(parameter, "ds_shape", parameter.shape)
            value = moments[name] if moments else torch.zeros(shape)
            if self._partitioned:
                zero.set_state(parameter, key, value)
            elif key in self._inner.state[parameter]:  # one that the loss never reaches has no state
                self._inner.state[parameter][key].copy_(value)

    def weights(self) -> Tensors:
        """Whole weights on the host, with this rank's BatchNorm statistics. All ranks must call this."""
        whole = zero.whole_weight if self._partitioned else _on_host
        return {
            name: (whole(tensor) if isinstance(tensor, nn.Parameter) else _on_host(tensor))
            for name, tensor in self.objective.state_dict(keep_vars=True).items()
        }

    def moments(self) -> Tensors:
        """The optimizer's state by parameter name. All ranks must call this."""
        if self._partitioned:
            return {name: _on_host(zero.whole_state(tensor, key)) for name, tensor, key in self._moments}
        state = self._inner.state
        return {name: _on_host(state[tensor].get(key, 0 * tensor)) for name, tensor, key in self._moments}

    def close(self) -> None:
        # Without this, ZeRO-3 would go on training this stage's model in the next stage.
        self._accelerator.free_memory()


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
