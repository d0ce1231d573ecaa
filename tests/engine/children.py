"""What a process that is about to be killed runs."""

import itertools
import time

import torch._dynamo  # noqa: F401 (optimizers import it, and it is slow)

from tdma_scale.engine.run import run
from tdma_scale.recipe.loading import load_recipe
from tdma_scale.runs import checkpoints


def train_in_child(recipe, saving, save_number, lingers):
    save_file, saves = checkpoints.save_file, itertools.count(1)

    def announcing(tensors, path, metadata):
        save_file(tensors, path, metadata)
        number = next(saves)
        if number == save_number:
            if lingers:
                path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
            saving.set()
        # A child whose killer is slow must not use up the run.
        if number >= save_number + (0 if lingers else 2):
            time.sleep(60)

    checkpoints.save_file = announcing
    run(load_recipe(recipe))
