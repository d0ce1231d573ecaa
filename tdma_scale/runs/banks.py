"""The bank that a recipe's text settings name."""

from typing import Any

from tdma_scale.errors import UserError
from tdma_scale.recipe.schema import Recipe
from tdma_scale.shards.format.manifest import ClassName
from tdma_scale.text.bank import Bank, bank_path, load_bank


def recipe_bank(recipe: Recipe, classes: list[ClassName]) -> Bank:
    return load_bank([name.text for name in classes], **_bank_settings(recipe))


def cached_bank(recipe: Recipe, classes: list[ClassName]) -> Bank | None:
    """The recipe's bank, if this machine has built it."""
    try:
        built = bank_path([name.text for name in classes], **_bank_settings(recipe)).exists()
    except UserError:  # an encoder in a folder that has gone
        return None
    return recipe_bank(recipe, classes) if built else None


def _bank_settings(recipe: Recipe) -> dict[str, Any]:
    text = recipe.text
    return {"encoder": text.encoder, "templates": text.templates, "attributes": text.attributes}
