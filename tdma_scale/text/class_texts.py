"""Class texts: their tidy form, and whether a text encoder can make anything of them."""

import re
import unicodedata
from collections.abc import Sequence

from tdma_scale.errors import UserError

REMEDY = (
    "Give the classes names in words with `tdma-scale shard --class-names FILE`, "
    "or train without text (`augment: none`)."
)

# Words that say that something is a class, and not which.
_PLACEHOLDER = re.compile(
    "category|class|cls|cluster|code|dir|folder|group|id|idx|image|img|index|item|label|lbl|no|nr|num|number"
    "|obj|object|part|product|sku|species|subject|synset|taxon|type"
)
# Hashes, UUIDs, Freebase ids (/m/01g317) and stock numbers (AB1234).
_CODE = re.compile(r"\b(?:(?=[a-f-]*\d)[0-9a-f-]{6,}|m[/. ]0\w+|[a-z]{1,2}-?\d{3,}\w*)\b")


def tidy(text: str) -> str:
    """One spelling for texts that differ only in spacing or in how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").split())


def is_meaningful(text: str) -> bool:
    """Whether it holds a word: "seven" and "Boeing 747" do; "7", "n01440764" and "class_3" do not."""
    text = text.lower().replace("_", " ")
    words = re.findall(r"[^\W\d]+", _CODE.sub(" ", text))
    if words == [text] and len(text) > 1:  # a placeholder with no number is an ordinary noun
        return True
    # One letter is a word only in scripts such as Chinese.
    return any((len(word) > 1 or not word.isascii()) and not _PLACEHOLDER.fullmatch(word) for word in words)


def checked_class_texts(class_texts: Sequence[str]) -> tuple[str, ...]:
    """The texts as prompts use them. Refuses the lot when most are numbers or codes."""
    if isinstance(class_texts, str) or len(class_texts) == 0:
        raise UserError(f"Class names must be a list with one name for each class, not {class_texts!r}.")
    texts = tuple(tidy(str(text).replace("_", " ")) for text in class_texts)
    if "" in texts:
        raise UserError(f"Class {texts.index('')} (counting from 0) has an empty name. {REMEDY}")
    odd = [str(given) for given, text in zip(class_texts, texts, strict=True) if not is_meaningful(text)]
    if 2 * len(odd) > len(texts):
        raise UserError(
            f"{len(odd):,} of the {len(texts):,} class names are numbers or codes, such as "
            f"{', '.join(map(repr, odd[:3]))}, which mean nothing to a text encoder. {REMEDY}"
        )
    return texts
