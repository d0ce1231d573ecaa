"""Cross-validation of any model's backbone on a dataset, and the labels that it speaks against."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tdma_scale.inference.eager import scoring_dtype
from tdma_scale.inference.examples import training_examples
from tdma_scale.inference.reader import Reader
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.stored import QUANTIZED, training_state
from tdma_scale.probe.fitting import Examples
from tdma_scale.probe.second_round import audited_answers
from tdma_scale.results.suspicion import suspects


@dataclass(frozen=True)
class Suspect:
    path: str
    label: str
    suggested: str
    score: float  # from 0 to 1


def models_examples(model: Classifier, folder: Path, reader: Reader) -> Examples:
    """With the features that training kept and, if the model knows all the classes, its text."""
    planned = model.config.plan.precision if model.config.plan else "auto"
    precision = "fp32" if reader.precision == "fp32" else "fast" if planned in QUANTIZED else planned
    dtype, text = scoring_dtype(precision, reader.processes.device), training_state(folder).get("text")
    examples = training_examples(replace(reader, precision=precision), model, "features", dtype)
    numbers = {name: number for number, name in enumerate(model.config.classes)}
    rows = [numbers.get(name, -1) for name in reader.dataset.manifest.classes]
    if text is None or -1 in rows or len(text) != len(numbers):
        return examples
    return replace(examples, text=torch.from_numpy(text[rows]), joint=True)


def audit(model: Classifier, folder: Path, reader: Reader) -> list[Suspect]:
    """Training images whose label is likely wrong, the likeliest first."""
    answers = audited_answers(models_examples(model, folder, reader))
    paths, classes = reader.dataset.origins("train").paths, reader.dataset.manifest.classes
    return [
        Suspect(paths[row], classes[answers.labels[row]].id, classes[suggested].id, score)
        for row, suggested, score in suspects(answers)
    ]
