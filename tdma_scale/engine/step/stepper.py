"""One optimizer step, alone or under DDP, and its state in a form that every engine reads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tdma_scale.data.pipeline import Batch
from tdma_scale.distributed.processes import Processes
from tdma_scale.engine.step.objective import Objective, Terms
from tdma_scale.engine.step.optimizer import build_optimizer
from tdma_scale.engine.step.schedule import Schedule
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.runs.checkpoints import Tensors


class Stepper:
    def __init__(
        self,
        objective: Objective,
        methods: StageMethods,
        schedule: Schedule,
        processes: Processes,
        compiled: bool,
    ) -> None:
        self.objective = objective.to(processes.device)  # again, for what its hooks have made
        self._schedule, self._processes, self._accelerator = schedule, processes, processes.accelerator
        self._compiled, device = compiled, processes.device.type
        self._scaler = torch.amp.GradScaler(device, enabled=objective.compute_dtype == torch.float16)
        self._accelerator.gradient_accumulation_steps = schedule.accumulation
        # A hook may freeze a layer for a while, and DDP would wait for its gradient.
        self._accelerator.ddp_handler.find_unused_parameters = any(hook.source for hook, _ in methods.hooks)
        self._arrange()
        optimizer = build_optimizer(objective, methods, fused=device in ("cpu", "cuda"))
        names = {parameter: name for name, parameter in objective.named_parameters()}
        # In the optimizer's order, by which its state is numbered.
        self._trained = {names[one]: one for group in optimizer.param_groups for one in group["params"]}
        self._module, wrapped = self._accelerator.prepare(objective, optimizer)
        # Accelerate's wrapper searches the disk for a package on each step.
        self._optimizer: Any = wrapped
        while self._optimizer is not optimizer and hasattr(self._optimizer, "optimizer"):
            self._optimizer = self._optimizer.optimizer

    def step(self, batches: Sequence[Batch], rate_factor: float) -> Terms:
        """Take one step, and return this rank's sums of the objective's terms, still on the device."""
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor
        sums = self._accumulate(batches)
        self._update()
        return sums

    def restore(self, first: Sequence[Batch], saved: Mapping[str, Any]) -> None:
        """Take up what `optimizer_state` gave, if anything. `first` is the next step's micro-batches."""
        if self._processes.world > 1:
            # DDP settles its buckets in its first pass, and their layout decides the order of a sum.
            self._idle_pass(first)
            self._optimizer.zero_grad()
        self._restore_state(saved)

    def weights(self) -> Tensors:
        """Whole weights on the host, with this rank's buffers. All ranks must call this."""
        return {name: on_host(tensor) for name, tensor in self.objective.state_dict().items()}

    def whole_weights(self) -> AbstractContextManager[None]:
        """Inside it, the objective's parameters can be read and changed. All ranks must enter it."""
        return nullcontext()

    def optimizer_state(self) -> dict[str, Any]:
        """On the host, by parameter name. All ranks must call this."""
        saved, names = self._optimizer.state_dict(), list(self._trained)
        state = saved.pop("state")
        saved["state"] = {names[key]: value for key, value in state.items() if isinstance(key, int)}
        saved["shared"] = {key: value for key, value in state.items() if not isinstance(key, int)}
        saved |= {"param_groups": self._group_numbers(), "loss_scale": self._scaler.state_dict()}
        return dict(tree_map_only(Tensor, on_host, saved))

    def close(self) -> None:
        # Without this, ZeRO-3 would go on training this stage's model in the next stage.
        self._accelerator.free_memory()
        if self._compiled:  # Dynamo compiles a function eight times at most, and a sweep has more stages
            torch.compiler.reset()

    def _arrange(self) -> None:
        self.objective.to(memory_format=torch.channels_last)
        if self._compiled:
            # A replayed CUDA graph overwrites the gradients that accumulation and DDP still hold.
            alone = self._processes.world == self._schedule.accumulation == 1
            graphs = self._processes.device.type == "cuda" and alone
            self.objective.compile(mode="reduce-overhead" if graphs else None, dynamic=False)

    def _accumulate(self, batches: Sequence[Batch]) -> Terms:
        # Engines average over ranks and micro-batches. Every image must count 1 / batch_size.
        scale = self._processes.world * len(batches) / self._schedule.batch_size
        sums: Terms = {}
        for batch in batches:
            self._accelerator.sync_gradients = last = batch is batches[-1]
            with nullcontext() if last else self._without_all_reduce():
                terms = self._module(batch.images, batch.labels, batch.positions, batch.weights)
                for name, term in terms.items():
                    sums[name] = sums.get(name, 0) + term.detach()
                self._accelerator.backward(self._scaler.scale(scale * terms["loss"]))
        return sums

    def _without_all_reduce(self) -> AbstractContextManager[None]:
        return self._accelerator.no_sync(self._module)  # type: ignore[no-any-return]

    def _update(self) -> None:
        if limit := self._schedule.stage.clip_norm:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._trained.values(), limit)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    def _idle_pass(self, batches: Sequence[Batch]) -> None:
        buffers = {name: buffer.clone() for name, buffer in self.objective.named_buffers()}
        self._accumulate([replace(batch, weights=0 * batch.weights) for batch in batches])
        for name, buffer in self.objective.named_buffers():
            buffer.detach().copy_(buffers[name])

    def _restore_state(self, saved: Mapping[str, Any]) -> None:
        if saved:
            self._load_state(saved)
        # Fused SGD makes its momentum in its first step only, and leaves it unwritten if fp16 skips that.
        for group in self._optimizer.param_groups:
            if group.get("fused") and group.get("momentum"):
                for parameter in group["params"]:
                    self._optimizer.state[parameter].setdefault(
                        "momentum_buffer", torch.zeros_like(parameter)
                    )

    def _load_state(self, saved: Mapping[str, Any]) -> None:
        current = self._optimizer.state_dict()
        own = {key: saved[key] for key in current.keys() - {"state", "param_groups"} if key in saved}
        state = dict(self._numbered(saved["state"])) | saved.get("shared", {})
        self._optimizer.load_state_dict(current | own | {"state": state})
        self._restore_group_numbers(saved)
        if self._scaler.is_enabled() and saved.get("loss_scale"):
            self._scaler.load_state_dict(saved["loss_scale"])

    def _numbered(self, state: Mapping[str, dict[str, Any]]) -> Iterator[tuple[Any, Any]]:
        for number, (name, parameter) in enumerate(self._trained.items()):
            if name in state:
                entries = dict(state[name])
                for key, value in entries.items():
                    # A fused step needs them laid out as the parameter is.
                    if isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim:
                        entries[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                yield number, entries

    def _group_numbers(self) -> list[dict[str, Any]]:
        """Some optimizers keep counters in their groups."""
        return [
            {key: value for key, value in group.items() if type(value) in (int, float, Tensor)}
            for group in self._optimizer.param_groups
        ]

    def _restore_group_numbers(self, saved: Mapping[str, Any]) -> None:
        for group, numbers in zip(self._optimizer.param_groups, saved.get("param_groups", ()), strict=False):
            group.update(numbers)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
