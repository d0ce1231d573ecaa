"""The image files on which an export is checked."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from tdma_scale.errors import UserError
from tdma_scale.inference.predicting import image_files, refuse_unlabelled
from tdma_scale.runs.datasets import choose_eval_split, recipe_dataset
from tdma_scale.runs.files import RunFiles
from tdma_scale.runs.migration import stored_recipe
from tdma_scale.shards.images import UnreadableImage, open_upright_rgb
from tdma_scale.shards.sources.samples import Sample

FEW, MANY = 16, 128  # enough to find a fault, and to measure what int8 changes


def trial_images(model: Path, given: list[Path], many: bool) -> list[bytes]:
    """The user's, or else those that the model was scored on. None if its dataset has gone."""
    count = MANY if many or given else FEW
    if given:
        problems: dict[str, str] = {}
        paths, files = image_files(given, problems), []
        for path in (paths[number] for number in _spread(len(paths), count)):
            try:
                files.append(Sample.of_file(path, "", path).read())
                open_upright_rgb(files[-1], (0, 1))
            except UnreadableImage as error:
                problems[path] = str(error)
        refuse_unlabelled(problems)
        return files
    with suppress(UserError, OSError):
        data = stored_recipe(RunFiles(model.expanduser().resolve().parent).run()).data
        dataset = recipe_dataset(data)
        split = choose_eval_split(data, dataset.manifest) or "train"
        return [dataset.read(split, number) for number in _spread(len(dataset.index(split)), count)]
    return []


def _spread(count: int, most: int) -> list[int]:
    return [int(number) for number in np.linspace(0, count - 1, min(count, most)).round()]
