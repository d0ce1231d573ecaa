"""What the headings of a table's columns mean."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tdma_scale.errors import DatasetError

# In lower case and without spaces or punctuation. Earlier path headings win over later ones.
PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "image", "imagename"),
    *("img", "photo", "picture", "paths", "filepaths", "filenames", "images", "imageid", "id"),
)
LABEL_HEADINGS = (
    *("label", "labels", "finelabel", "class", "classname", "classid", "labelname", "labelid"),
    *("category", "categoryname", "categoryid", "target", "species", "breed"),
)
SPLIT_HEADINGS = ("split", "subset", "partition", "set", "dataset")
_NUMBERED = "(?:id|ids|uid|no|nr|num|number|code|name)"
_SURE_GROUP = re.compile(f"(?:patient|lesion|case|study|slide|video){_NUMBERED}|patient")
_GROUP = re.compile(
    "(?:patient|lesion|case|study|slide|video|subject|participant|person|individual|animal|specimen|user|"
    f"sender|session|sequence|seq|series|scan|clip|scene|site|location|batch|lot|part|group){_NUMBERED}?|pid"
)


class UnknownColumn(DatasetError):
    """It asks for one of the options that name a column."""


class NamedColumns(NamedTuple):
    """The columns that the user names, each by its heading or its number."""

    path: str | None = None
    label: str | None = None
    group: str | None = None


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def find_column(headings: Sequence[str], wanted: str) -> int | None:
    for spelling in (str.strip, plain):
        found = [n for n, heading in enumerate(headings) if heading and spelling(heading) == spelling(wanted)]
        if len(found) == 1:
            return found[0]
    number = wanted.strip()
    return int(number) - 1 if number.isdecimal() and 0 < int(number) <= len(headings) else None


def usual_label_columns(candidates: Mapping[int, str]) -> list[int]:
    usual = [n for n, heading in candidates.items() if plain(heading) in LABEL_HEADINGS]
    return [n for n in usual if plain(candidates[n]) == "label"] or usual


def likely_label_columns(candidates: Mapping[int, str]) -> list[int]:
    """Of the columns that could hold the labels, those that their headings leave in question."""
    no_subjects = [n for n, heading in candidates.items() if not _SURE_GROUP.fullmatch(plain(heading))]
    return usual_label_columns(candidates) or no_subjects or list(candidates)


def is_group_heading(heading: str) -> bool:
    return bool(_GROUP.fullmatch(plain(heading)))


def group_remarks(headings: Sequence[str], where: object) -> list[str]:
    """A remark, if some of these unused columns name each image's subject."""
    found = sorted(
        filter(is_group_heading, headings), key=lambda text: not _SURE_GROUP.fullmatch(plain(text))
    )
    return [
        f"{where} has a column {heading!r}. If images that share it show one subject, keep them on one side "
        f"of --holdout with --group-column {heading!r}."
        for heading in found[:1]
    ]


def which_column(where: object, holds: str, option: str, choices: Sequence[str]) -> DatasetError:
    if not choices:
        return DatasetError(f"{where} has no column of {holds}.")
    listed = ", ".join(choices[:30]) + (", …" if len(choices) > 30 else "")
    return UnknownColumn(f"Which column of {where} holds the {holds}? Name one with {option}: {listed}.")
