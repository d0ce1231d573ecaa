"""Notices masks among photos. Names make a kind of file suspect, and the pixels of a few decide."""

import random
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import numpy as np
from PIL import Image

from tdma_scale.errors import DatasetError
from tdma_scale.shards.images import UnreadableImage, opened
from tdma_scale.shards.sources.omissions import glob_matcher
from tdma_scale.shards.sources.samples import Sample, counted

_WORDS = ("mask", "segm", "truth", "annot", "label", "trimap", "matte")
_SHORT_WORDS = ("gt", "seg", "ann", "lbl", "msk")
_MASK_WORD = re.compile(
    rf"[-_. ]?(?:{'|'.join(_WORDS)}|(?<![a-z])(?:{'|'.join(_SHORT_WORDS)})s?(?![a-z]))", re.IGNORECASE
)
_LAST_WORD = re.compile(r"(.+)([-_. ][^\W\d_]+)")
_DIGITS = re.compile(r"(\d+)")
_IMAGES = re.compile("images?|imgs?", re.IGNORECASE)
_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".gif")
_PROBES = 7  # files of a kind whose pixels are looked at
_MOST_KINDS = 12
_FEW_COLOURS = 32


@dataclass
class _Kind:
    """The suspects that one glob finds."""

    files: list[Sample] = field(default_factory=list)
    twins: list[Sample] = field(default_factory=list)  # each file's photo, where only the pairing is suspect
    apart: bool = False  # whether the twins lie in another folder, which could be a class


class _Look(NamedTuple):
    size: tuple[int, int]
    is_flat: bool


def refuse_masks(samples: Sequence[Sample]) -> None:
    kinds = sorted(_suspects(samples).items(), key=lambda item: (item[1].apart, -len(item[1].files)))
    masks: set[Sample] = set()
    globs = []
    for glob, kind in kinds[:_MOST_KINDS]:
        if not masks.issuperset(kind.files) and _are_masks(kind, samples):
            masks.update(kind.files)
            globs.append(glob)
    if not masks:
        return
    matchers = [glob_matcher(glob) for glob in globs]
    others = [s for s in samples if s not in masks and any(matches(s.origin) for matches in matchers)]
    remedy = " ".join(f"--exclude {shlex.quote(glob)}" for glob in globs)
    if others:
        remedy += f" (narrow it, as it also matches {counted(len(others), 'file')} like {others[0].origin})"
    raise DatasetError(
        f"There seem to be masks among the photos: {counted(len(masks), 'file')}, "
        f"such as {min(masks).origin}.\n"
        f"Leave them out with {remedy}, or pass --keep-masks if they are pictures to classify."
    )


def _suspects(samples: Iterable[Sample]) -> dict[str, _Kind]:
    folders = defaultdict(list)
    for sample in samples:
        folders[sample.origin.rpartition("/")[0]].append(sample)
    kinds: dict[str, _Kind] = defaultdict(_Kind)
    by_number: dict[str, _Kind] = defaultdict(_Kind)
    for folder, members in folders.items():
        for named in dict.fromkeys(filter(_MASK_WORD.search, folder.split("/"))):
            kinds[f"{named}/"].files += members
        _suspects_in_folder(members, kinds)
        for glob, file, twin in _numbered_in_step(members):
            by_number[glob].files.append(file)
            by_number[glob].twins.append(twin)
    for name, twin_name, files, twins in _mirrored(folders):
        if _is_lossless(files[0]) and not _MASK_WORD.search(name):
            kind = kinds[f"{name}/"]
            kind.files += files
            kind.twins += twins
            kind.apart |= not _IMAGES.fullmatch(twin_name)
    # What a surer sign has found keeps its glob.
    known = {file for kind in kinds.values() if not kind.apart for file in kind.files}
    found = by_number | _named_after_others(folders)
    return {glob: kind for glob, kind in found.items() if not known.issuperset(kind.files)} | kinds


def _numbered_in_step(members: list[Sample]) -> Iterator[tuple[str, Sample, Sample]]:
    """Files of one folder with the same numbers in other words, like 7_img.png and 7_roi.png, and a glob."""
    if not any(map(_is_lossless, members)):
        return
    forms = defaultdict(list)
    for sample in members:
        forms[_DIGITS.sub("0", sample.origin.rpartition("/")[2])].append(sample)
    series = [_series(files) for files in forms.values() if len(forms) > 1 and 8 * len(files) > len(members)]
    for (words, files), (other_words, twins) in permutations(series, 2):
        shared = [number for number in files if number in twins]
        if len(words) > 1 and 2 * len(shared) > len(files) and _is_lossless(files[shared[0]]):
            glob = f"*{words[-1]}" if words[0] == other_words[0] else "*".join(words)
            yield from ((glob, files[number], twins[number]) for number in shared)


def _series(files: list[Sample]) -> tuple[list[str], dict[tuple[str, ...], Sample]]:
    """Of names that differ in numbers alone: the text around those, and the file that has each."""
    rows = [_DIGITS.split(file.origin.rpartition("/")[2]) for file in files]
    varying = [n for n, column in enumerate(zip(*rows, strict=True)) if len(set(column)) > 1]
    words = "".join("/" if n in varying else part for n, part in enumerate(rows[0])).split("/")
    return words, {tuple(row[n] for n in varying): file for row, file in zip(rows, files, strict=True)}


def _named_after_others(folders: dict[str, list[Sample]]) -> dict[str, _Kind]:
    """Folders whose files take their names from the folder above, or from several other folders."""
    lossless = {folder: members for folder, members in folders.items() if _is_lossless(members[0])}
    # By stem, and by path without suffix. A third file shows that folders merely number their files alike.
    namesakes: dict[str, list[Sample]] = defaultdict(list)
    parents = {folder.rpartition("/")[0] for folder in lossless}
    for folder, members in folders.items() if lossless else ():
        for sample in members:
            stem = _name(sample)[0]
            for key in (stem, f"{folder}/{stem}") if folder in parents else (stem,):
                if len(namesakes[key]) < 3:
                    namesakes[key].append(sample)

    def twin(file: Sample, folder: str) -> Sample | None:
        stem, above = _name(file)[0], folder.rpartition("/")[0]
        for name in (stem, parts[1]) if (parts := _LAST_WORD.fullmatch(stem)) else (stem,):
            for key in (f"{above}/{name}", name):
                if others := [other for other in namesakes.get(key, ()) if other is not file]:
                    return others[0] if len(others) == 1 else None
        return None

    kinds: dict[str, _Kind] = defaultdict(_Kind)
    for folder, members in lossless.items():
        if folder and all(twin(file, folder) for file in _spread(members)):
            pairs = {file: photo for file in members if (photo := twin(file, folder))}
            homes = {photo.origin.rpartition("/")[0] for photo in pairs.values()}
            above, _, name = folder.rpartition("/")
            kind = kinds[f"{name}/"]
            kind.files += pairs
            kind.twins += pairs.values()
            kind.apart |= len(homes) == 1 and homes != {above}
    return kinds


def _is_lossless(sample: Sample) -> bool:
    return sample.origin.lower().endswith(_LOSSLESS)


def _mirrored(folders: dict[str, list[Sample]]) -> Iterator[tuple[str, str, list[Sample], list[Sample]]]:
    """Pairs of folders whose files are named alike, and whose paths differ in the two names given."""
    alike: dict[object, dict[str, list[Sample]]] = defaultdict(dict)
    for folder, members in folders.items():
        parts, content = folder.split("/"), (len(members), _name(members[0])[0], _name(members[-1])[0])
        for n, name in enumerate(parts):
            alike[content, n, *parts[:n], *parts[n + 1 :]][name] = members
    for mirrors in alike.values():
        for name, members in mirrors.items():
            if (twin := next((other for other in mirrors if other != name), None)) is not None:
                yield name, twin, members, mirrors[twin]


def _suspects_in_folder(members: list[Sample], kinds: dict[str, _Kind]) -> None:
    def pair(glob: str, file: Sample, twin: Sample) -> None:
        kinds[glob].files.append(file)
        kinds[glob].twins.append(twin)

    names = list(map(_name, members))
    stems = {stem: sample for (stem, _), sample in zip(names, members, strict=True)}
    text = "\n".join(stems).lower()
    worded = any(word in text for word in _WORDS + _SHORT_WORDS)  # far quicker than a search of each name
    for (stem, suffix), sample in zip(names, members, strict=True):
        if worded and (words := _MASK_WORD.findall(stem)):
            kinds[f"*{words[-1]}*{suffix}"].files.append(sample)
        elif (twin := stems[stem]).origin != sample.origin:
            pair(f"*{suffix}", sample, twin)
            pair(f"*{_name(twin)[1]}", twin, sample)
        elif stem[-1:].isalpha() and (parts := _LAST_WORD.fullmatch(stem)) and parts[1] in stems:
            pair(f"*{parts[2]}{suffix}", sample, stems[parts[1]])
        elif (words := stem.split("_", 1))[-1] != stem and words[1] in stems:
            pair(f"{words[0]}_*{suffix}", sample, stems[words[1]])


def _name(sample: Sample) -> tuple[str, str]:
    name = sample.origin.rpartition("/")[2]
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix) if dot else (name, "")


def _are_masks(kind: _Kind, samples: Sequence[Sample]) -> bool:
    """Masks are flat where their photos are not. In a set of drawings or scans, everything is flat."""
    if not _mostly_flat(_spread(kind.files)):
        return False
    if not kind.twins:
        suspects = set(kind.files)
        rest = [*filter(None, map(_look, _spread([sample for sample in samples if sample not in suspects])))]
        return 4 * sum(not look.is_flat for look in rest) > len(rest)  # which may hold other masks
    sizes = [
        mask.size
        for mask, photo in zip(map(_look, _spread(kind.files)), map(_look, _spread(kind.twins)), strict=False)
        if mask and photo and mask.size == photo.size and not photo.is_flat
    ]
    # Two classes may well number their files alike. Then only sizes that vary in step show a pairing.
    return 2 * len(sizes) > len(_spread(kind.files)) and (not kind.apart or len(set(sizes)) > 1)


def _spread(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The same few positions of any list of this length."""
    return random.Random(0).sample(samples, min(_PROBES, len(samples)))


def _mostly_flat(samples: Sequence[Sample]) -> bool:
    lead = 0
    for look in filter(None, map(_look, samples)):
        lead += 1 if look.is_flat else -1
        if abs(lead) == 2:  # enough to go by, and large pictures are slow to decode
            break
    return lead > 0


def _look(sample: Sample) -> _Look | None:
    try:
        with opened(Sample.of_file(sample.origin, sample.label, sample.file).read()) as image:
            size = image.size
            image.draft(None, (512, 512))
            small = image.resize((96, 96), Image.Resampling.NEAREST)
            if small.mode.startswith(("I", "F")):
                return _Look(size, len(np.unique(np.asarray(small))) <= _FEW_COLOURS)
            small = small.convert("RGBA")
    except UnreadableImage:
        return None
    values = np.asarray(small)[..., :3]
    two_tone = ((values < 48) | (values > 207)).mean() > 0.95  # as JPEG or soft edges leave a mask
    return _Look(size, bool(two_tone) or small.getcolors(_FEW_COLOURS) is not None)
