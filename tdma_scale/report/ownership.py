"""Which reports are ours to replace, and whether a run's report still shows its results."""

import hashlib
import re
from pathlib import Path

from tdma_scale.errors import UserError
from tdma_scale.runs.files import REPORT, RunFiles
from tdma_scale.runs.folder import RunFolder
from tdma_scale.shards.dataset import Dataset
from tdma_scale.terminal import remarks

_OURS = re.compile(rb"<!doctype html>.{,600}<title>[^<]* \xc2\xb7 tdma_scale</title>", re.DOTALL)


def results_digest(runs: list[RunFiles]) -> str:
    """What a page of these runs is made from. The page carries it."""
    results = [[files.stage_result(stage) for stage in files.finished_stages()] for files in runs]
    return hashlib.sha256(repr(results).encode()).hexdigest()


def check_replaceable(page: Path) -> None:
    if page.exists(follow_symlinks=False) and not _OURS.match(_opening(page)):
        raise UserError(
            f"{page} is not a report of ours, so it is left alone. Move it, or name another place."
        )


def refresh_report(folder: RunFolder, dataset: Dataset, wanted: bool) -> None:
    """Leave no report of ours in the run's folder that shows other results than the run's."""
    page = folder.path / REPORT
    opening = _opening(page)
    if results_digest([folder.files]).encode() in opening:
        return
    if wanted:
        from tdma_scale.report.gathering import write_report

        with folder.saving():
            write_report([folder.path], page, dataset)
        remarks.print(f"Report: {page}")
    elif _OURS.match(opening):
        page.unlink()


def _opening(page: Path) -> bytes:
    if not page.is_file():
        return b""
    with page.open("rb") as file:
        return file.read(1 << 16)
