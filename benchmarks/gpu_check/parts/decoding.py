"""`data.decode=device` against the host's decoder: the pixels that reach the backbone, and the result."""

import torch

from benchmarks.gpu_check.comparing import HALF, compare
from benchmarks.gpu_check.lab import Lab, Trial
from benchmarks.gpu_check.outcomes import expect, require

# In standard deviations of a channel, about 6 of 255 levels. Decoders round and smooth colours differently.
PIXEL_TOLERANCE = 0.1


def calm(lab: Lab) -> str:
    trial, pixels = _on_the_device(lab, "watch", log_every=1)
    return f"{pixels}; {compare(lab, trial, lab.reference({}), HALF)}"


def disturbed(lab: Lab) -> str:
    trial, pixels = _on_the_device(lab, "disturb", log_every=1000)  # a log line would wait for the GPU
    expect(trial.seen.refusals, "the decoder refused nothing, so nothing is shown")
    return f"{pixels}, through {trial.seen.refusals} refused calls"


def _on_the_device(lab: Lab, decoder: str, log_every: int) -> tuple[Trial, str]:
    require("torchcodec")
    trial = lab.train({"data.decode": "device", "log_every": log_every}, decoder=decoder, inspect=True)
    device = lab.options.device.type
    expect(trial.seen.decoded_on == device, f"TorchCodec decoded no batch on {device}")
    ours, wanted = torch.cat(trial.seen.pixels), torch.cat(lab.reference({}).seen.pixels)
    errors = (ours - wanted).abs().flatten(1).amax(1)
    wrong = int((~(errors <= PIXEL_TOLERANCE)).sum())
    expect(not wrong, f"{wrong} of {len(errors)} images differ from the host's, by up to {errors.max():.2g}")
    return trial, f"{len(errors)} images are within {errors.max():.2g} of the host's"


CHECKS = {"every kind of JPEG": calm, "a busy stream and a refused JPEG": disturbed}
