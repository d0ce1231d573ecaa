"""timm's optimizers, under their names there."""

from timm.optim import get_optimizer_class, list_optimizers

from tdma_scale import register

# The names left out need apex or bitsandbytes.
for _name in list_optimizers(exclude_filters=["fused*", "bnb*"]):
    # timm's own `sgd` is Nesterov's, which here is a key of the stage.
    register.optimizer(_name)(get_optimizer_class("momentum" if _name == "sgd" else _name))
