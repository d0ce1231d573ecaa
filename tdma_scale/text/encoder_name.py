"""What an encoder's name stands for, worked out with no network and no heavy import."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from tdma_scale.errors import UserError

ALIASES = {
    "clip": "ViT-B-32-quickgelu:openai",
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "gpt-2": "openai-community/gpt2",
}
CHOICES = (
    "Use clip, bert, gpt2, an open_clip model as ARCHITECTURE:WEIGHTS or hf-hub:OWNER/NAME, "
    "a transformers model as OWNER/NAME, or a model's folder."
)


@dataclass(frozen=True)
class EncoderName:
    model: str  # as its library spells it
    weights: str = ""  # an open_clip architecture's tag or file
    local: Path | None = None  # the folder or file on this machine that holds the weights

    def identity(self) -> list[str]:
        """What a bank's key holds of its encoder. A local model counts by its content, wherever it lies."""
        if self.local is None:
            return [self.model, self.weights]
        if self.local.is_file():
            return [self.model, _digest(self.local)]
        files = sorted(path for path in self.local.iterdir() if path.is_file() and path.name[0] != ".")
        return [f"{path.name} {_digest(path)}" for path in files]

    def __str__(self) -> str:
        return f"{self.model}:{self.weights}" if self.weights else self.model


def parse_encoder(name: str) -> EncoderName:
    name = name.strip()
    name = ALIASES.get(name.lower(), name)
    if not name:
        raise UserError(f"The text encoder's name is empty. {CHOICES}")
    if name.startswith("hf-hub:"):
        return EncoderName(name)
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if folder.is_dir():
        prefix = "local-dir:" if (folder / "open_clip_config.json").is_file() else ""
        return EncoderName(f"{prefix}{folder}", local=folder)
    if name.startswith(("local-dir:", "/", ".", "~")):
        raise UserError(f"The text encoder {name!r} is not a folder. {CHOICES}")
    model, _, weights = name.partition(":")
    file = Path(weights).expanduser()
    return EncoderName(model, str(file), file) if file.is_file() else EncoderName(model, weights)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
