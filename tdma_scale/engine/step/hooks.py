"""Calls a stage's hooks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from tdma_scale.engine.step.objective import Objective
from tdma_scale.engine.step.schedule import Schedule
from tdma_scale.errors import UserError
from tdma_scale.methods.hooks.event import MOMENTS, Event
from tdma_scale.recipe.methods import StageMethods


class Hooks:
    def __init__(
        self,
        methods: StageMethods,
        objective: Objective,
        schedule: Schedule,
        class_counts: Tensor,
        is_main: bool,
    ) -> None:
        hooks = [
            hook.build(options, model=objective, class_counts=class_counts) for hook, options in methods.hooks
        ]
        for (method, _), hook in zip(methods.hooks, hooks, strict=True):
            named = [name for name in dir(hook) if name.startswith("on_")]
            if not named or not set(named) <= set(MOMENTS):
                raise UserError(
                    f"The hook {method.name} has {named}. Its methods are among: {', '.join(MOMENTS)}."
                )
        self._objective, self._own_modules = objective, set(objective.modules())
        self._keepers = [hook for hook in hooks if isinstance(hook, nn.Module)]
        self._untangle()
        objective.hooks.extend(self._keepers)
        self._calls = {
            name: [getattr(hook, name) for hook in hooks if hasattr(hook, name)] for name in MOMENTS
        }
        self._schedule = schedule
        self._event = partial(
            Event,
            stage=methods.name,
            steps=schedule.steps,
            epochs=schedule.epochs,
            is_main=is_main,
            model=objective,
            backbone=objective.backbone,
            head=objective.loss.head,
            loss=objective.loss.criterion,
        )
        self.whole_weights: Callable[[], AbstractContextManager[None]] = nullcontext

    @contextmanager
    def replayed(self, taken: int) -> Iterator[None]:
        """Repeat the starts that a checkpoint is past, since they may set more than tensors.

        The block loads the checkpoint and builds the optimizer. What hooks froze is frozen after it.
        """
        parameters = list(self._objective.parameters())
        at_first = [parameter.requires_grad for parameter in parameters]
        length = self._schedule.steps_per_epoch
        self._call(["on_stage_start"] * (taken > 0), 0, 0)
        for step in range(0, taken, length):
            self._call(["on_epoch_start"], step, step // length)
        now = [parameter.requires_grad for parameter in parameters]
        for parameter, trains in zip(parameters, at_first, strict=True):
            parameter.requires_grad_(trains)
        yield
        for parameter, trains in zip(parameters, now, strict=True):
            parameter.requires_grad_(trains)

    def before(self, step: int) -> None:
        epoch, within = divmod(step, self._schedule.steps_per_epoch)
        self._call(
            ["on_stage_start"] * (step == 0) + ["on_epoch_start"] * (within == 0) + ["on_step_start"],
            step,
            epoch,
        )

    def after(self, step: int) -> None:
        taken, length = step + 1, self._schedule.steps_per_epoch
        last = taken == self._schedule.steps
        moments = ["on_step_end"] + ["on_epoch_end"] * (last or taken % length == 0) + ["on_stage_end"] * last
        self._call(moments, taken, step // length)

    def _call(self, moments: list[str], step: int, epoch: int) -> None:
        if calls := [call for moment in moments for call in self._calls[moment]]:
            with torch.no_grad(), self.whole_weights():
                for call in calls:
                    call(self._event(step=step, epoch=epoch))
                self._untangle()

    def _untangle(self) -> None:
        """A hook's tensors are saved but not trained. What it refers to in the model is not its own."""
        for hook in self._keepers:
            for name, child in list(hook.named_children()):
                if child in self._own_modules:
                    delattr(hook, name)
                    object.__setattr__(hook, name, child)
            for child in hook.children():
                child.requires_grad_(False)
