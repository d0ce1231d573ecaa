"""A dataset's classes: one numbering for all its splits, and the text that prompts use."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.manifest import ClassName, Manifest
from tdma_scale.shards.sources.class_names import read_class_names
from tdma_scale.shards.sources.samples import class_identity, some

MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Classes:
    """The classes of a dataset once a source is added to it."""

    names: list[ClassName]
    ids: dict[str, str]  # each of the source's labels: its class's id
    label_numbers: dict[str, str]  # as in the manifest

    @property
    def positions(self) -> dict[str, int]:
        return {name.id: position for position, name in enumerate(self.names)}


def settle_classes(
    existing: Manifest,
    labels: set[str],
    number_names: Mapping[str, str] | None,
    class_names: Path | None,
    added: Sequence[str] = (),
) -> Classes:
    """Keep the dataset's classes, whose positions never change, and add the source's new ones after them.

    Last come the `added` ones, which need have no image.
    """
    added = [class_identity(name) for name in added]
    if "" in added:
        raise DatasetError("--add-class needs a name.")
    _check_count(len(labels))
    known = {name.id: name.text for name in existing.classes}
    spelt = {label: class_identity(label) for label in _in_usual_order(labels)}
    numbered = number_names is not None and all(label.isdecimal() for label in spelt.values())
    own_names = {label: class_identity(name) for label, name in (number_names or {}).items()}
    texts = {}
    if class_names is not None:
        texts = read_class_names(class_names, list(spelt.values()), [*own_names.values(), *known, *added])

    ids = _ids_of_numbers(existing, spelt, own_names, texts) if numbered else spelt
    if known and known.keys().isdisjoint(ids.values()):
        raise DatasetError(
            f"None of these classes ({some(ids.values())}) is among the dataset's ({some(known)}). Name them "
            "alike in every split, say with --class-names which class each number is, or use another folder."
        )
    given = texts | {ids[label]: texts[name] for label, name in spelt.items() if name in texts}
    usual = {ids[label]: default_text(own_names.get(label, ids[label])) for label in spelt}
    # A class that an earlier split knew only by its number takes the name that this one has for it.
    default = known | {name: text for name, text in usual.items() if known.get(name, name) == name}
    default |= {name: default_text(name) for name in added if name not in default}
    names = [ClassName(name, given.get(name, text)) for name, text in default.items()]
    _check_names(names, known, given, class_names)

    numbers = {spelt[label]: name for label, name in ids.items()} if numbered else {}
    agrees = all(existing.label_numbers.get(number, name) == name for number, name in numbers.items())
    return Classes(names, ids, existing.label_numbers | (numbers if agrees else {}))


def _ids_of_numbers(
    existing: Manifest, numbers: dict[str, str], own_names: dict[str, str], texts: dict[str, str]
) -> dict[str, str]:
    """A numbered class is identified by its name, where the source or the dataset has one for the number."""
    known = {name.id for name in existing.classes}
    distinct = set(own_names.values())
    named = len(distinct) == len(own_names) and own_names.keys() >= numbers.keys()
    known_by_number = known.isdisjoint(distinct) and not known.isdisjoint(numbers.values())
    if named and not known_by_number:
        return {label: own_names[label] for label in numbers}
    meant = {number: text for number, text in texts.items() if text in known} | existing.label_numbers
    return {label: meant.get(number, number) for label, number in numbers.items()}


def default_text(class_id: str) -> str:
    if re.fullmatch(r"n\d{8}", class_id):
        class_id = _wordnet_names().get(class_id, class_id)
    return " ".join(class_id.replace("_", " ").split()) or class_id


@cache
def _wordnet_names() -> dict[str, str]:
    """The first name of each of ImageNet-21k's synsets. Importing timm to ask it would take seconds."""
    timm = find_spec("timm")
    assert timm is not None
    table = Path(str(timm.origin)).parent / "data" / "_info" / "imagenet_synset_to_lemma.txt"
    rows = (line.split("\t") for line in table.read_text(encoding="utf-8").splitlines())
    return {synset: names.split(",")[0] for synset, names in rows}


def _in_usual_order(labels: set[str]) -> list[str]:
    if all(label.isdecimal() for label in labels):
        return sorted(labels, key=lambda label: (len(label.lstrip("0")), label.lstrip("0"), label))
    return sorted(labels, key=class_identity)


def _check_count(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise DatasetError(
            f"There are {classes:,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels are classes and not, say, the images' own names."
        )


def _check_names(
    names: list[ClassName], settled: Container[str], given: Mapping[str, str], class_names: Path | None
) -> None:
    _check_count(len(names))
    if len(names) < 2:
        raise DatasetError(
            f"There is only one class, {names[0].id!r}, and a classifier needs two. If the class folders are "
            "inside that one, give it as the source."
        )
    if class_names is not None and (
        left := [n.id for n in names if n.id not in given and n.text.isdecimal()]
    ):
        raise DatasetError(f"{class_names} gives no text for {some(left)}. Add a line for each.")
    seen: dict[str, str] = {}
    for name in (name.id for name in names):
        if re.search("[\ud800-\udfff]", name):
            raise DatasetError(f"The class name {name!r} is not valid UTF-8. Rename it.")
        loose = name.lstrip("0") if name.isdecimal() else re.sub(r"[\s_]+", " ", name.casefold())
        other = seen.setdefault(loose, name)
        if other != name and name not in settled and not (name in given and other in given):
            raise DatasetError(
                f"{other!r} and {name!r} look like one class spelt in two ways. Spell them alike or, if "
                "they are two classes, give each its text with --class-names."
            )
