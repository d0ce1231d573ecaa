"""What a folder's name says about its role."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from tdma_scale.shards.sources.samples import TEST, TRAIN, VAL

_FILLER = "(?:data|dataset|set|split|seg|image|img|photo|pic|picture|file|folder|dir|集)s?"
_SPLIT_WORDS = {
    TRAIN: "train|training|trainval|trn|learn|learning|entrenamiento|entrainement|apprentissage|treino|训练",
    VAL: "val|valid|validate|validation|dev|eval|evaluation|validacion|validacao|验证",
    TEST: "test|testing|tst|holdout|heldout|exam|prueba|teste|测试",
}
_SPLITS = {
    name: re.compile(f"(?:{_FILLER})?(?:{words})(?:{_FILLER})?") for name, words in _SPLIT_WORDS.items()
}
# Too short to show that folders are splits, but clear once their content has shown it.
ABBREVIATIONS = {"tr": TRAIN, "va": VAL, "vl": VAL, "te": TEST, "ts": TEST}
_HOLDER = re.compile(f"{_FILLER}|jpe?g|png|jpegimages|rgb", re.IGNORECASE)
_UNLABELLED = re.compile("unknown|un(?:label+ed|sorted)|pred(?:ict(?:ions?)?)?|inference|submission")
_SERIES = (
    "patient|pat|pt|p|subject|subj|sub|s|person|participant|user|case|study|series|slide|sample|specimen|id|"
    "video|vid|clip|seq|sequence|scan|session|visit|run|day|week|batch|lot|plate|part|set|fold|folder|"
    "cam|camera|site|scene|location|mag|magnification|zoom"
)
_PART = re.compile(
    rf"(?:{_SERIES})(?:[-_ .]*\d[\w.-]*|[-_ ][a-z]|(?-i:[A-Z]))|"
    r"\d+ ?x|x\d+|(?:19|20)\d\d(?:[-_.]?\d\d){0,2}|\d{3}apple|"  # 40X, a date, a phone's roll
    "front|back|side|top|day|night|indoors?|outdoors?|raw|originals?|augmented|old|new|more|extra",
    re.IGNORECASE,
)


class SplitName(NamedTuple):
    split: str
    rest: tuple[str, ...]  # the name's other words: none in `train_set`, and one in `bullet_train`


def split_name(name: str) -> SplitName | None:
    words = _words(name)
    for split, pattern in _SPLITS.items():
        if any(map(pattern.fullmatch, words)):
            rest = (word for word in words if not (pattern.fullmatch(word) or _HOLDER.fullmatch(word)))
            return SplitName(split, tuple(rest))
    return None


def sure_splits(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that says nothing else, or differs from another in that alone: `cars_train`."""
    named = {name: found for name in names if (found := split_name(name))}
    present = set(named.values())
    return {
        name: split
        for name, (split, rest) in named.items()
        if not rest or any((other, rest) in present for other in _SPLITS if other != split)
    }


def is_holder(name: str) -> bool:
    """Whether a name, like `images`, tells nothing of what is inside."""
    return bool(_HOLDER.fullmatch(name))


def says_unlabelled(name: str) -> bool:
    return any(map(_UNLABELLED.fullmatch, _words(name)))


def is_part(name: str) -> bool:
    """Whether a name is that of a share of a class's images: a patient, a date, a magnification, a view."""
    return bool(_PART.fullmatch(name)) or is_holder(name)


def _words(name: str) -> list[str]:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", unaccented).casefold())
