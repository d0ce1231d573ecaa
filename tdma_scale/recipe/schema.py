"""Every key of a recipe, with its default and its bounds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

VERSION = 1
NO_ENCODER = "none"


def within[T](default: T, low: float, high: float = float("inf")) -> T:
    return field(default=default, metadata={"bounds": (low, high)})


def operational[T](default: T, low: float = 0) -> T:
    """A key that says how or where a run is carried out. It may change when the run resumes."""
    return field(default=default, metadata={"operational": True, "bounds": (low, float("inf"))})


@dataclass
class Images:
    """How training images are varied."""

    crop: Literal["auto", "resized", "padded", "none"] = "auto"  # auto: padded if stored at image_size
    min_area: float = within(0.08, 0.01, 1)  # of a resized crop
    padding: int = within(4, 0, 256)  # of a padded crop, in pixels
    flip: bool = True
    rotation: float = within(0.0, 0, 180)  # degrees either way
    trivial_augment: float = within(0.0, 0, 1)  # its strength; 1 is the published "wide" one
    color_jitter: float = within(0.0, 0, 1)
    cutout: int = within(0, 0, 4096)  # side of the blanked square, in pixels


@dataclass
class Data:
    root: str = operational("")  # a dataset's folder or URL; a run follows its checksums, not its place
    image_size: int = within(224, 4, 4096)
    fit: Literal["auto", "crop", "squash", "pad"] = "auto"  # auto: a start model's own, else nothing is cut
    crop_fraction: float | None = within(None, 0.1, 1)  # evaluation's centre crop; null: the backbone's
    eval_split: str = "auto"  # auto: test, else val, else no evaluation
    images: Images = field(default_factory=Images)
    download: Literal["none", "cifar10", "cifar100"] = operational("none")  # when root is missing
    imbalance_factor: float | None = operational(None, low=1)  # of a download (null: 100); else checked
    workers: int = operational(8)  # per process, and at most its share of the cores
    decode: Literal["workers", "device"] = "workers"  # device: training JPEGs by nvJPEG
    cache_dir: str | None = operational(None)  # for remote shards
    cache_size: str | None = operational(None)  # per node, such as 200GB
    features_dir: str | None = operational(None)  # keeps a frozen backbone's features for other runs


@dataclass
class Model:
    backbone: str = "resnet50"
    pretrained: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # passed to the backbone's constructor
    flip_average: bool = False  # predict from the mean feature of an image and its mirror image


@dataclass
class Text:
    encoder: str = "clip"  # auto: the text tower of an open_clip backbone, if that is one
    templates: Any = "default"  # a list, or the name of a built-in set
    attributes: Any = "default"  # likewise
    draws: int = within(30, 1, 4096)  # augmented copies of each feature
    projection: Literal["learned", "identity"] = "learned"
    sign: Literal["paper", "authors"] = "paper"  # Δ = e(T₁) − e(T₀), or its opposite
    shuffle_classes: bool = False  # a control: anchor and pull each class to another's text


@dataclass
class Checkpoint:
    every_steps: int = operational(500, low=1)
    keep: int = operational(2, low=1)


@dataclass
class Stage:
    """`train`, `sampler`, `optimizer`, `loss`, `augment` and `hooks` name registered methods."""

    train: str = "all"
    train_options: dict[str, Any] = field(default_factory=dict)
    start: str | None = None  # an earlier stage or a model folder; null: the stage before
    sampler: str = "instance"
    sampler_options: dict[str, Any] = field(default_factory=dict)
    images: dict[str, Any] = field(default_factory=dict)  # keys of data.images that this stage changes
    epochs: int = within(10, 1)
    min_steps: int = within(0, 0)  # more epochs are run when the dataset is too small to fill these
    max_steps: int | None = within(None, 1)  # ends the stage, and its schedule, early
    batch_size: int | None = within(256, 2, 2**20)  # global; null: fitted to the dataset, and lr with it

    optimizer: str = "sgd"
    optimizer_options: dict[str, Any] = field(default_factory=dict)
    lr: float = within(0.1, 0)
    backbone_lr: float | None = within(None, 0)  # null: lr
    momentum: float = within(0.9, 0, 0.9999)  # AdamW's first beta
    nesterov: bool = False
    weight_decay: float = within(5e-4, 0)
    clip_norm: float = within(0.0, 0)  # of the whole gradient; 0: no clipping
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    milestones: list[float] = field(default_factory=lambda: [0.25, 0.5, 0.75])  # step: tenfold cuts
    warmup: float = within(0.0, 0, 1)  # like milestones, a fraction of the stage
    ema: float = within(0.0, 0, 0.999999)  # the decay of a moving average of the weights; 0: none

    loss: str = "cross_entropy"
    loss_options: dict[str, Any] = field(default_factory=dict)
    smoothing: float = within(0.0, 0, 0.99)
    logit_adjustment: float = within(0.0, 0)  # times the sampler's log prior, added in the loss
    text_anchor: float = within(0.0, 0)  # length of a fixed part of the head, along each class's text
    augment: str = "none"
    augment_options: dict[str, Any] = field(default_factory=dict)
    strength: float = within(1.0, 0)  # multiplies Δ
    text_pull: float = within(0.0, 0)  # of a borrowed Δ, from the class's mean towards its text
    combine: Literal["mean", "sum"] = "mean"  # of the clean and augmented losses
    mix: Literal["none", "mixup", "cutmix", "manifold_mixup"] = "none"
    mix_alpha: float = within(1.0, 0.01, 100)  # λ ~ Beta(mix_alpha, mix_alpha)

    hooks: list[str] = field(default_factory=list)
    hook_options: dict[str, Any] = field(default_factory=dict)  # by hook
    lora_rank: int = within(8, 1, 1024)
    batch_norm: Literal["update", "frozen"] = "update"
    cache_features: bool = True  # under a frozen backbone, encode images once and not at each draw
    standardize: bool = False  # train on cached features as if centred and of length 1
    views_per_class: int | None = within(None, 1)  # cached views of a rare class; null: the mean class size
    tau: float = within(1.0, 0)  # the exponent of tau_norm, the weight of prior
    eval_every: int = operational(0)  # epochs between evaluations; 0: at the end only


@dataclass
class Recipe:
    version: int = within(VERSION, 1, VERSION)
    output: str = operational("")  # default: runs/<the recipe's name>
    seed: int = within(0, 0, 2**32 - 1)
    precision: Literal["auto", "fast", "fp32", "bf16", "fp16"] = "auto"
    device_batch: int | None = operational(None, low=2)  # most images in one forward pass; null: by memory
    compile: bool | None = operational(None)  # null: long stages on a GPU
    tracking: Any = operational(None)  # tensorboard, wandb or mlflow, or a list of them
    log_every: int = operational(50, low=1)  # steps
    report: bool = operational(True)
    plugins: Any = operational(None)  # Python files; a run follows their content, not their place
    data: Data = field(default_factory=Data)
    model: Model = field(default_factory=Model)
    text: Text = field(default_factory=Text)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    stages: dict[str, Stage] = field(default_factory=dict)

    @property
    def output_folder(self) -> Path:
        return Path(self.output).expanduser()

    @property
    def plugin_files(self) -> list[str]:
        return as_list(self.plugins)

    @property
    def trackers(self) -> list[str]:
        return [name for name in as_list(self.tracking) if name != "none"]


def as_list(value: Any) -> list[str]:
    """For keys that take one name or several."""
    return [str(name) for name in (value if isinstance(value, list) else [value]) if name is not None]
