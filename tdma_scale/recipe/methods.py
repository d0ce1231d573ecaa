"""The methods that a stage names, looked up and checked against each other."""

from collections.abc import Iterator
from typing import Any

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.plugins.registry import Method, Registry
from tdma_scale.recipe.schema import NO_ENCODER, Recipe, Stage

_OF_STEPS = "loss", "sampler", "optimizer", "lr", "weight_decay", "logit_adjustment", "text_anchor"


def is_probe(kind: Method | None) -> bool:
    return kind is not None and kind.name == "probe" and not kind.source


class StageMethods:
    def __init__(self, recipe: Recipe, name: str) -> None:
        self.name, self.key = name, f"stages.{name}"
        self.stage = stage = recipe.stages[name]
        self._recipe = recipe
        self._train = self._find(register.stage, "train")
        self.kind = self._train.build(stage.train_options, lora_rank=stage.lora_rank, tau=stage.tau)
        self.sampler = self._find(register.sampler, "sampler")
        self.loss = self._find(register.loss, "loss")
        self.optimizer = self._find(register.optimizer, "optimizer")
        self.augmentation = None if stage.augment == "none" else self._find(register.augmentation, "augment")
        self.hooks = list(self._find_hooks())
        self._check()

    @property
    def probes(self) -> bool:
        return is_probe(self._train)

    @property
    def reads_text(self) -> bool:
        return self.uses_text or (self.probes and self._recipe.text.encoder != NO_ENCODER)

    @property
    def draws_from_text(self) -> bool:
        return self.augmentation is not None and self.augmentation.takes("bank")

    @property
    def uses_text(self) -> bool:
        return self.draws_from_text or self.stage.text_anchor > 0 or self.needs_text_directions

    @property
    def needs_text_directions(self) -> bool:
        """An augmentation that also takes `text_pull` needs no text while that is 0."""
        method = self.augmentation
        if method is None or not method.takes("text_directions"):
            return False
        return self.stage.text_pull > 0 or not method.takes("text_pull")

    @property
    def needs_cached_features(self) -> bool:
        method = self.augmentation
        return self.stage.standardize or (
            method is not None and any(map(method.takes, ("features", "labels")))
        )

    @property
    def can_cache_features(self) -> bool:
        return self.stage.cache_features and not self.kind.trains_backbone and self.stage.mix == "none"

    @property
    def freezes_random_backbone(self) -> bool:
        untrained = self.stage.start == "none" and not self._recipe.model.pretrained
        return untrained and bool(self.kind.needs_trained_backbone)

    def plugins(self) -> list[Method]:
        """Those that are not ours."""
        named = [self._train, self.sampler, self.loss, self.optimizer, self.augmentation]
        named += [hook for hook, _ in self.hooks]
        if self.stage.start == "none":
            named.append(register.backbone.methods.get(self._recipe.model.backbone))
        return [method for method in named if method and method.source]

    def _find(self, registry: Registry, key: str) -> Method:
        method = registry.find(getattr(self.stage, key), f"{self.key}.{key}")
        method.check(getattr(self.stage, f"{key}_options"), f"{self.key}.{key}_options")
        return method

    def _find_hooks(self) -> Iterator[tuple[Method, dict[str, Any]]]:
        stage = self.stage
        for name, options in stage.hook_options.items():
            if name not in stage.hooks or not isinstance(options, dict):
                raise UserError(
                    f"{self.key}.hook_options.{name} must be the options of one of the stage's hooks."
                )
        for name in stage.hooks:
            hook, options = register.hook.find(name, f"{self.key}.hooks"), stage.hook_options.get(name, {})
            hook.check(options, f"{self.key}.hook_options.{name}")
            yield hook, options
        if stage.ema:
            yield register.hook.built_in["ema"], {"decay": stage.ema}

    def _check(self) -> None:
        stage, key = self.stage, self.key
        if not hasattr(self.kind, "takes_steps"):
            raise UserError(f"{key}.train: {stage.train} must be a subclass of tdma_scale.StageKind.")
        if stage.start == "none" and self.kind.needs_trained_head:
            raise UserError(f"{key} adjusts a trained head. Set {key}.start to a stage or a model folder.")
        if not self.kind.takes_steps and (
            (self.augmentation and not self.probes) or self.hooks or stage.mix != "none"
        ):
            raise UserError(
                f"{key}: train: {stage.train} takes no steps, so it has no augment, mix, ema or hooks."
            )
        if self.probes and (
            unused := [name for name in _OF_STEPS if getattr(stage, name) != getattr(Stage, name)]
        ):
            raise UserError(
                f"{key}.{unused[0]} would change nothing, because a probe takes no steps. "
                "finetune_steps.yaml trains its head in steps."
            )
        if self.draws_from_text and self._recipe.text.attributes == "none":
            raise UserError(f"{key}.augment needs attributes. Set text.attributes to default, or to a list.")
        if self.uses_text and self._recipe.text.encoder == NO_ENCODER:
            raise UserError(f"{key} uses text, and there is no text encoder. Name one in text.encoder.")
        if stage.augment_options and not self.augmentation:
            raise UserError(f"{key}.augment_options are set, but {key}.augment is none.")
        if stage.smoothing and not self.loss.takes("smoothing"):
            raise UserError(f"{key}: the loss {stage.loss} has no smoothing. Set {key}.smoothing=0.")
        if self.needs_cached_features and not self.can_cache_features:
            cause = "standardize" if stage.standardize else f"augment: {stage.augment}"
            raise UserError(f"{key}: {cause} needs a frozen backbone, cache_features and no mix.")
        pulls = self.augmentation and self.augmentation.takes("text_pull")
        if stage.text_pull and not (pulls and self._recipe.text.projection == "identity"):
            raise UserError(
                f"{key}.text_pull needs augment: borrowed, text.projection: identity, and a backbone whose "
                "features lie in the text encoder's space, as CLIP's do."
            )
