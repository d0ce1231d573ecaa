"""Ranks, and processes to kill. They start from one that has done the imports, so each takes a moment."""

import gc
import itertools
import multiprocessing
import os
import signal
import time
from datetime import timedelta

import timm  # noqa: F401
import torch._dynamo

from tdma_scale.cli.comparing import sweep
from tdma_scale.cli.errors import reporting_mistakes
from tdma_scale.cli.training import train
from tdma_scale.distributed import processes
from tdma_scale.engine import sweeping
from tdma_scale.engine.run import run
from tdma_scale.engine.step.hooks import Hooks
from tdma_scale.inference.reader import Reader
from tdma_scale.recipe.loading import load_recipe
from tdma_scale.runs import checkpoints
from tests.training import free_port

CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload([__name__])
gc.freeze()  # or each child's collections would walk, and so copy, all that is imported


def zero(level):
    return {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": str(level)}


def on_ranks(world, folder, work, *arguments, environment=None):
    """Run `work` on CPU ranks, as a launcher would. Gives their exit statuses and all that they printed."""
    shared = {
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": world,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    shared = os.environ | shared | {"ACCELERATE_USE_CPU": "true"} | (environment or {})
    log = folder / "printed.txt"
    log.write_text("")
    ranks = [
        CHILDREN.Process(
            target=_rank, args=(shared | {"RANK": rank, "LOCAL_RANK": rank}, log, work, arguments)
        )
        for rank in range(world)
    ]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(300)
        return [rank.exitcode for rank in ranks], log.read_text()
    finally:
        for rank in ranks:
            rank.kill()


def _rank(environment, log, work, arguments):
    os.environ.update({name: str(value) for name, value in environment.items()})
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with reporting_mistakes():
        work(*arguments)


def train_until(recipe, steps=None):
    """`train`. The last rank alone gets a SIGTERM, during that step of this attempt."""
    after, taken = Hooks.after, itertools.count(1)

    def counting(self, step):
        after(self, step)
        if next(taken) == steps and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            signal.raise_signal(signal.SIGTERM)

    Hooks.after = counting
    train(str(recipe))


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


def train_until_scoring(recipe):
    """The last rank gets a SIGTERM while all score."""
    evaluate = Reader.evaluate

    def signalled(*arguments, **options):
        if os.environ["RANK"] != "0":
            signal.raise_signal(signal.SIGTERM)
        return evaluate(*arguments, **options)

    Reader.evaluate = signalled
    train(str(recipe))


def sweep_counting_groups(file):
    """Prints how many process groups each cell made."""
    new_group, made = torch.distributed.new_group, []
    torch.distributed.new_group = lambda *arguments, **options: (
        made.append(1) or new_group(*arguments, **options)
    )
    one_run, processes.FAILURE_TIMEOUT = sweeping.run, timedelta(seconds=5)

    def counting(*arguments, **options):
        made.clear()
        try:
            return one_run(*arguments, **options)
        finally:
            print(f"{len(made)} new groups", flush=True)

    sweeping.run = counting
    sweep(str(file))


def train_compiled(recipe):
    """Tracing is what our code can break. Generating code for the trace would take minutes."""
    compile_module, graphs = torch.nn.Module.compile, []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch.nn.Module.compile = lambda self, **_: compile_module(self, backend=backend)
    train(str(recipe))
    print("convolutions were compiled" if any("conv2d" in graph.code for graph in graphs) else "none were")
