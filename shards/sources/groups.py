"""Groups of images that show one subject: setting them by a pattern, and noticing that there are some."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from operator import attrgetter

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.sources.samples import TRAIN, VAL, Sample, Source, counted

_LOOKED_AT = 50_000  # neighbouring paths, which is plenty to see a habit of naming
_NAME_THEN_COUNTER = r"([^/]+)[-_ ]\d+\.\w+$"  # alice_1.jpg
_USUAL_PATTERNS = (
    r"([^/]+)\.rf\.",  # Roboflow's augmented copies of one photo
    r"(?:^|/)([^/\d]*\d+)[-_ .][^/]+\.\w+$",  # patient12_left.jpg
    r"([^/]*\d[^/]*)[-_ ][^/]+\.\w+$",  # 2024_site3_0001.jpg
    _NAME_THEN_COUNTER,
    r"(.+)/",  # a folder for each subject
)


def compile_group_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UserError(
            f"--group-pattern {shlex.quote(pattern)} is not a regular expression ({error}). "
            r"An example is 'patient\d+'."
        ) from None


def group_in(path: str, pattern: re.Pattern[str]) -> str:
    """What the pattern's brackets capture, or else all that it matches."""
    match = pattern.search(path)
    return "" if match is None else "/".join(filter(None, match.groups())) or match[0]


def describe_groups(source: Source, option: str) -> list[str]:
    """Remarks on the groups that `option` gave."""
    sizes = {name: Counter(sample.group for sample in samples) for name, samples in source.splits.items()}
    alone = sum(groups.pop("", 0) for groups in sizes.values())
    count = len(set().union(*sizes.values()))
    if not count:
        example = next(iter(source.splits.values()))[0].origin
        raise DatasetError(f"{option} gives no image a group. The first image is {example}.")
    remarks = [f"{option} gives {counted(count, 'group')}."]
    if alone:
        remarks[0] += f" In no group, and so each on its own: {counted(alone, 'image')}."
    for one, other in combinations(sizes, 2):
        if shared := sorted(sizes[one].keys() & sizes[other].keys()):
            remarks.append(
                f"In both {one} and {other}, which flatters the score: {counted(len(shared), 'group')}, "
                f"such as {shared[0]!r}."
            )
    return remarks


def suggest_groups(source: Source) -> list[str]:
    """A remark, if a holdout may be taken and the paths fall into groups that are smaller than classes."""
    if TRAIN not in source.splits or VAL in source.splits:
        return []
    samples = sorted(source.splits[TRAIN], key=attrgetter("origin"))[:_LOOKED_AT]
    for pattern in _USUAL_PATTERNS:
        if groups := _obvious_groups(samples, pattern):
            first, second, *_ = max(groups, key=len)
            return [
                f"The paths seem to fall into groups, such as {first.origin} and {second.origin}. "
                "If a group shows one subject, keep it on one side of --holdout with "
                f"--group-pattern {shlex.quote(pattern)}."
            ]
    return []


def _obvious_groups(samples: Sequence[Sample], pattern: str) -> list[list[Sample]]:
    compiled = re.compile(pattern)
    probes = samples[:: len(samples) // 100 + 1]
    if sum(bool(compiled.search(sample.origin)) for sample in probes) < 0.8 * len(probes):
        return []
    by_name = defaultdict(list)
    for sample in samples:
        if name := group_in(sample.origin, compiled):
            by_name[name].append(sample)
    groups = [members for members in by_name.values() if len(members) > 1]
    if pattern == _NAME_THEN_COUNTER:  # Without a count that starts again, the name is a mere search word.
        groups = [members for members in groups if max(map(_counter, members)) <= len(members)]
    classes = len({sample.label for sample in samples})
    obvious = len(groups) >= max(4, 2 * classes) and 2 * sum(map(len, groups)) > len(samples)
    return groups if obvious else []


def _counter(sample: Sample) -> int:
    return int(re.findall(r"\d+", sample.origin.rpartition(".")[0])[-1])
