"""The four ratios that the project aims for. A missed aim is printed; a wrong result fails."""

from dataclasses import asdict

from benchmarks import augmentation
from benchmarks.gpu_check.lab import Lab
from benchmarks.gpu_check.outcomes import require
from benchmarks.harness import OURS, Row


def kernel(lab: Lab) -> str:
    row = _kept(lab, augmentation.features_row(augmentation.shapes(lab.options)[0], lab.options))
    return _speedup(lab, row, augmentation.DIRECT, 2)


def loss(lab: Lab) -> str:
    row = _kept(lab, augmentation.loss_row(augmentation.shapes(lab.options)[0], lab.options))
    figures = [_speedup(lab, row, augmentation.DIRECT, 4), _speedup(lab, row, augmentation.FOLDED, 1)]
    if lab.on_gpu:
        share = row.notes[f"peak MB, {OURS}"] / row.notes[f"peak MB, {augmentation.DIRECT}"]
        figures.append(
            f"{share:.2f} of the direct formula's memory{_verdict(lab, 'a third', share <= 1 / 3)}"
        )
    return "; ".join(figures)


def step(lab: Lab) -> str:
    lab.inputs()
    from benchmarks import imagenet

    added = _kept(lab, imagenet.step_row(lab.options)).notes[imagenet.ADDED]
    return f"the augmentation adds {added:.2f}%{_verdict(lab, 'under 1%', added < 1)}"


def jpeg_to_step(lab: Lab) -> str:
    lab.inputs()
    require("torchcodec")
    from benchmarks import imagenet

    row = _kept(lab, imagenet.epoch_row(lab.options, lab.new_folder()))
    on_device = row.median(imagenet.PEER) / row.median(imagenet.ON_DEVICE)
    return f"{_speedup(lab, row, imagenet.PEER, 2)}; {on_device:.2f}× with data.decode=device"


def _kept(lab: Lab, row: Row) -> Row:
    lab.timings.append(asdict(row))
    return row


def _speedup(lab: Lab, row: Row, peer: str, aim: float) -> str:
    ratio = row.median(peer) / row.median(OURS)
    return f"{ratio:.2f}× as fast as the {peer}{_verdict(lab, f'{aim}×', ratio >= aim)}"


def _verdict(lab: Lab, aim: str, met: bool) -> str:
    if lab.options.quick:
        return " (a toy size, with nothing compiled)"
    return f" (aim: {aim}, {'met' if met else 'MISSED'})"


CHECKS = {"kernel": kernel, "loss": loss, "ResNeXt-50 step": step, "JPEG to optimizer step": jpeg_to_step}
