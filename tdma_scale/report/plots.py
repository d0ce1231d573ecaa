"""The report's figures, as SVG."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tdma_scale.report.contents import RunData, StageData, TextVectors
from tdma_scale.results.metrics import ACCURACIES, calibration, recalls

_STYLE: Any = {
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_BAND_RATIO = 1.6  # of the largest to the smallest class in one point of a line
_CURVE_POINTS = 300


def svg(draw: Callable[..., None], subject: object, panels: int = 1, height: float = 3.4) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((5.4 if panels == 1 else 11, height), layout="constrained")
        axes = figure.subplots(1, panels, squeeze=False)[0]
        draw(subject, *axes)
        handles, labels = axes[0].get_legend_handles_labels()
        place: Any = "outside lower center"
        figure.legend(handles, labels, loc=place, ncols=2 if panels == 1 else 5)
        image = io.BytesIO()
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None})
    return image.getvalue()


def groups(runs: Sequence[RunData], axes: Axes) -> None:
    series = list(_series(runs))
    width = 0.8 / len(series)
    for number, (_, stage, style) in enumerate(series):
        heights = [np.nan if stage.scores[name] is None else stage.scores[name] for name in ACCURACIES]
        bars = axes.bar(np.arange(4) + (number + 0.5) * width - 0.4, np.array(heights), width, **style)
        if len(series) <= 4:
            axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set(xticks=range(4), xticklabels=ACCURACIES, ylabel="accuracy, %", xlim=(-0.5, 3.5))


def frequency(runs: Sequence[RunData], axes: Axes) -> None:
    for run, stage, style in _series(runs):
        _by_class_size(axes, run, recalls(stage.predictions, len(run.classes)), style)
    axes.set(ylabel="accuracy, %", ylim=(-3, 103))


def norms(runs: Sequence[RunData], axes: Axes) -> None:
    for run, stage, style in _series(runs):
        _by_class_size(axes, run, stage.norms / stage.norms.mean(), style)
    axes.set(ylabel="weight norm ÷ the stage's mean")


def reliability(runs: Sequence[RunData], axes: Axes) -> None:
    axes.plot([0, 100], [0, 100], color="0.8", linewidth=1)
    for _, stage, style in _series(runs):
        confidence, accuracy, error = calibration(stage.predictions)
        label = f"{style['label']} (ECE {100 * error:.1f})"
        axes.plot(100 * confidence, 100 * accuracy, marker=".", color=style["color"], label=label)
    axes.set(xlabel="confidence, %", ylabel="accuracy, %")


def curves(runs: Sequence[RunData], loss: Axes, accuracy: Axes, speed: Axes) -> None:
    ends = dict.fromkeys((run.name for run in runs), 0.0)
    for run, stage, style in _series(runs):
        lines = [
            (loss, "loss", "-"),
            (loss, "clean_loss", "--"),
            (loss, "augmented_loss", ":"),
            (accuracy, "train_accuracy", "-"),
            (accuracy, "eval_all", "o--"),
            (speed, "images_per_second", "-"),
        ]
        for axes, key, form in lines:
            points = np.array(
                [(ends[run.name] + line["epoch"], line[key]) for line in stage.log if key in line]
            )
            if len(points):
                epochs, values = _averaged(points, _CURVE_POINTS).T
                label = style["label"] if key == "loss" else None
                marks = form if len(points) > 1 else "o"
                axes.plot(epochs, values, marks, color=style["color"], label=label, markersize=3)
        ends[run.name] += stage.log[-1]["epoch"] if stage.log else 0
    loss.set(xlabel="epoch", ylabel="loss (clean: dashed, augmented: dotted)")
    accuracy.set(xlabel="epoch", ylabel="training accuracy, % (evaluation: dots)")
    speed.set(xlabel="epoch", ylabel="images a second", ylim=(0, None))


def text_map(text: TextVectors, axes: Axes) -> None:
    """The paper's Figure 3. One t-SNE holds both kinds of vector, so their distances can be compared."""
    from sklearn.manifold import TSNE

    vectors = np.concatenate([text.deltas, text.direct])
    perplexity = min(30, (len(vectors) - 1) / 2)
    points = TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0).fit_transform(vectors)
    deltas, direct = points[: len(text.deltas)], points[len(text.deltas) :]
    for number, attribute in enumerate(text.attributes):
        colour = _attribute_colour(attribute, number)
        across, up = deltas[text.delta_attributes == number].T
        axes.scatter(across, up, s=12, color=colour, label=f" {attribute}")
        across, up = direct[number]
        axes.scatter(across, up, s=110, marker="*", color=colour, edgecolors="black", linewidths=0.5)
    axes.set(xticks=[], yticks=[], facecolor="0.93")


def _attribute_colour(attribute: str, number: int) -> Any:
    named = f"xkcd:{attribute.removesuffix(' colored')}"
    return named if named in matplotlib.colors.XKCD_COLORS else matplotlib.colormaps["tab20"](number % 20)


def _series(runs: Sequence[RunData]) -> Iterator[tuple[RunData, StageData, dict[str, Any]]]:
    pairs = [(run, stage) for run in runs for stage in run.stages]
    palette = matplotlib.colormaps["tab10" if len(pairs) <= 10 else "tab20"]
    for number, (run, stage) in enumerate(pairs):
        # The space keeps a name that starts with _ in the legend.
        label = f" {stage.name}" if len(runs) == 1 else f" {run.name[-30:]}: {stage.name}"
        yield run, stage, {"label": label, "color": palette(number % palette.N)}


def _by_class_size(axes: Axes, run: RunData, values: NDArray[Any], style: dict[str, Any]) -> None:
    """A dot for each class, and a line through the means of classes of like size."""
    points = np.stack([run.train_counts, values], 1)
    points = points[~np.isnan(values) & (points[:, 0] > 0)]
    alpha = np.clip(100 / max(len(points), 1), 0.1, 0.35)
    dots: Any = {"s": 7, "color": style["color"], "alpha": alpha, "linewidths": 0, "rasterized": True}
    axes.scatter(points[:, 0], points[:, 1], **dots)
    # Equal steps in the logarithm, or the few common classes would vanish among thousands of rare ones.
    bands = np.floor(np.log(points[:, 0]) / np.log(_BAND_RATIO))
    if len(points):
        axes.plot(*np.array([points[bands == band].mean(0) for band in np.unique(bands)]).T, **style)
    axes.set(xscale="log", xlabel="training images of the class")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def _averaged(points: NDArray[Any], most: int) -> NDArray[np.float64]:
    return np.array([part.mean(0) for part in np.array_split(points, min(most, len(points)))])
