"""The default recipes on an 8 GB card, which a memory fraction makes of a larger one."""

from functools import partial
from typing import Any

from benchmarks.gpu_check.lab import Lab
from benchmarks.gpu_check.outcomes import expect

CARD_BYTES = 8 * 2**30
USABLE_BYTES = CARD_BYTES - 3 * 2**28  # the driver and CUDA's context take the rest

_REDUCED = {
    "precision": "fp32",
    "compile": False,
    "data.image_size": 32,
    "model.backbone": "test_resnet",
    "text.templates": ["a {}"],
    "text.attributes": ["red"],
    "text.projection": "learned",
}


def fits(recipe: str, stages: list[str], pictures: str, classes: int, compile: bool, lab: Lab) -> str:
    """Each stage is cut short and starts from random weights. Models and batches keep their size."""
    lab.inputs()
    settings: dict[str, Any] = {
        "data.root": lab.once(f"{classes} classes of {pictures}", partial(_dataset, pictures, classes, lab)),
        "data.eval_split": "train",
        "data.download": "none",
        "model.pretrained": False,
        "report": False,
        **({"compile": True} if compile else {}),  # as the whole run would by itself
        **{f"stages.{stage}.max_steps": 2 if lab.options.quick else 8 for stage in stages},
    }
    if lab.options.quick:
        settings |= _REDUCED | {f"stages.{stage}.batch_size": 8 for stage in stages}
    seen = lab.train(settings, recipe=recipe, memory_bytes=USABLE_BYTES).seen
    if not lab.on_gpu:
        return "it runs; a CPU has no memory limit to meet"
    summary = f"it took {seen.peak_bytes / 2**30:.1f} of {USABLE_BYTES / 2**30} GiB"
    expect(0 < seen.peak_bytes <= USABLE_BYTES, summary)
    return f"{summary}, training on {seen.rows} images at a time" if seen.rows else summary


def _dataset(pictures: str, classes: int, lab: Lab) -> str:
    from benchmarks import inputs

    if lab.options.quick:
        return str(lab.inputs()["data.root"])
    folder = lab.new_folder()
    files = getattr(inputs, pictures)(None, folder)
    return lab.shard(inputs.class_folders(files, [2000 // classes] * classes, folder / "images"))


CHECKS = {
    "imagenet_lt_crt": partial(fits, "imagenet_lt_crt", ["representation", "crt"], "photos", 1000, True),
    "cifar100_lt": partial(fits, "cifar100_lt", ["representation"], "thumbnails", 100, True),
    "finetune_steps": partial(fits, "finetune_steps", ["head"], "photos", 1000, False),
}
