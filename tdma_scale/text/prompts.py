"""From class texts, templates and attributes to the sentences that are encoded. Imports nothing heavy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tdma_scale.errors import UserError
from tdma_scale.text.class_texts import checked_class_texts, tidy
from tdma_scale.text.word_sets import ATTRIBUTE_SETS, TEMPLATE_SETS

SLOT = "{}"
MAX_DELTAS = 2**24  # four times ImageNet's 1,000 classes with the `full` sets

# An attribute with one of these words is a phrase that follows its noun: "at night", "covered in mud".
_FOLLOWING_WORDS = {
    *("about", "above", "across", "after", "against", "along", "among", "around", "as", "at", "before"),
    *("behind", "below", "beneath", "beside", "between", "by", "during", "for", "from", "in", "indoors"),
    *("inside", "into", "near", "of", "on", "onto", "outdoors", "outside", "over", "that", "through", "to"),
    *("under", "upon", "which", "while", "with", "within", "without", "a", "an", "the"),
}


@dataclass(frozen=True)
class Prompts:
    """Variant `v` is template `v // len(attributes)` with attribute `v % len(attributes)`.

    A template's "a" or "an" stays as written, so a variant differs from its plain prompt
    by the attribute alone and Δ holds no change of article.
    """

    class_texts: tuple[str, ...]
    templates: tuple[str, ...]
    attributes: tuple[str, ...]

    @property
    def variants(self) -> int:
        return len(self.templates) * len(self.attributes)

    def variant_form(self, variant: int) -> str:
        """The variant's sentence, with `{}` where the class text goes."""
        template, attribute = divmod(variant, len(self.attributes))
        return self.templates[template].replace(SLOT, _with_slot(self.attributes[attribute]))

    def fill(self, forms: Sequence[str]) -> list[str]:
        """Every class in every form, class by class."""
        return [form.replace(SLOT, text) for text in self.class_texts for form in forms]

    def attribute_words(self) -> list[str]:
        return [tidy(attribute.replace(SLOT, " ")) for attribute in self.attributes]


def check_prompts(
    class_texts: Sequence[str],
    templates: str | Sequence[str] = "default",
    attributes: str | Sequence[str] = "default",
) -> Prompts:
    """Resolve the built-in sets, and raise `UserError` for every mistake that shows without an encoder."""
    prompts = Prompts(
        checked_class_texts(class_texts),
        _entries("template", templates, TEMPLATE_SETS),
        _entries("attribute", attributes, ATTRIBUTE_SETS),
    )
    for template in prompts.templates:
        if SLOT not in template:
            raise UserError(
                f'The template {template!r} has no {{}} for the class name, as in "a photo of a {{}}".'
            )
    if SLOT in prompts.attributes:
        raise UserError('The attribute \'{}\' has no words. Write it like "rusty" or "{} at night".')
    deltas = len(prompts.class_texts) * prompts.variants
    if deltas > MAX_DELTAS:
        raise UserError(
            f"{len(prompts.class_texts):,} classes × {len(prompts.templates):,} templates × "
            f"{len(prompts.attributes):,} attributes make a bank of {deltas:,} vectors, and the limit is "
            f"{MAX_DELTAS:,}. Use fewer templates or attributes."
        )
    return prompts


def _with_slot(attribute: str) -> str:
    if SLOT in attribute:
        return attribute
    follows = not _FOLLOWING_WORDS.isdisjoint(attribute.lower().split())
    return f"{SLOT} {attribute}" if follows else f"{attribute} {SLOT}"


def _entries(kind: str, given: str | Sequence[str], sets: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    if isinstance(given, str):
        if given not in sets:
            raise UserError(
                f"There is no built-in set of {kind}s named {given!r}. The sets are {', '.join(sets)}. "
                f"Give your own {kind}s as a list, such as [{given!r}]."
            )
        return sets[given]
    if len(given) == 0:
        raise UserError(f"The list of {kind}s is empty. Give at least one, or one of: {', '.join(sets)}.")
    entries: dict[str, None] = {}  # an ordered set
    for raw in given:
        if not isinstance(raw, str) or not (entry := tidy(raw)):
            raise UserError(f"Each {kind} must be some text, not {raw!r}. In YAML, put it in quotes.")
        if set("{}") & set(entry.replace(SLOT, " ", 1)):
            raise UserError(
                f"The {kind} {entry!r} has braces other than one {{}}, which stands for the class name. "
                "Remove the others, and anything between them."
            )
        if entry in entries:
            raise UserError(f"The {kind} {entry!r} is listed twice. Remove one.")
        entries[entry] = None
    return tuple(entries)
