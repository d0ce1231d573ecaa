"""Rows of the plan to batches on the device: read, decode in threads, copy, finish."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from tdma_scale.data.augment.finish import eval_crops, finish, training_crops
from tdma_scale.data.augment.pixel_ops import send
from tdma_scale.data.augment.views import Views
from tdma_scale.data.budget import Budget, runs_within
from tdma_scale.data.decode import crop_views
from tdma_scale.data.device_decode import Prepared, crop_views_on_device, prepare, require_decoder
from tdma_scale.data.preprocessing import Pixels, Preprocessing, model_pixels
from tdma_scale.data.transforms import normalize
from tdma_scale.shards.dataset import Dataset
from tdma_scale.shards.images import open_upright_rgb
from tdma_scale.shards.read.reader import Reader
from tdma_scale.shards.read.remote.waiting import Stop
from tdma_scale.shards.sampling.plan import Rows

SMALL_SIDE = 64  # Images of one shape up to this are cropped in batches, on the device.
HELD_BYTES = 1 << 30  # A split of them up to this size stays there, decoded.
TASK_ROWS, TASK_BYTES = 32, 16 << 20
READ_BYTES = 256 << 20  # of files, in all workers together
BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Batch:
    images: torch.Tensor  # float32, normalised, channels last; None from `TrainStream.rows`
    labels: torch.Tensor
    samples: torch.Tensor  # rows of the index
    positions: torch.Tensor  # what every random draw for a row is keyed by
    weights: torch.Tensor  # 1 for a real row, 0 for padding


def describe(rows: Rows, labels: NDArray[np.int32], images: torch.Tensor, device: torch.device) -> Batch:
    weights = np.arange(len(rows.samples)) < rows.real
    columns = np.array([labels[rows.samples], rows.samples, rows.positions, weights])
    label, sample, position, real = send(columns, torch.int64, device)
    return Batch(images, label, sample, position, real.float())


class Pipeline:
    """Loads a split's images: as evaluation sees them, or as `views` varies them."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        preprocessing: Preprocessing,
        views: Views | None,
        *,
        workers: int,
        device: torch.device | str,
        decode_on_device: bool = False,
    ) -> None:
        self._dataset, self._split, self._preprocessing, self._views = dataset, split, preprocessing, views
        self._workers, self.device = workers, torch.device(device)
        if self.device.type == "cpu":
            self.device = torch.device("cpu")  # Accelerate says cpu:0
        stored, size = dataset.manifest.split(split), preprocessing.image_size
        self._small = stored.fits(SMALL_SIDE)
        shape = stored.image_shape if self._small and stored.image_shape else [size, size]
        # Every fit gives a square image the same picture, so training takes those as they are stored.
        self._as_stored = self._small and (
            preprocessing.fit == "crop" or (views is not None and shape[0] == shape[1])
        )
        if not self._as_stored:  # Pillow fits each as it is decoded, exactly as for `predict`.
            self._small &= size <= SMALL_SIDE and (views is None or views.whole)
            shape = [size, size]
        self._shape = (*shape, 3)
        fits = stored.samples * int(np.prod(self._shape)) <= HELD_BYTES
        self._held = self._small and fits and dataset.window(split) is None
        self._decode_on_device = decode_on_device and not self._small and views is not None
        if self._decode_on_device:
            require_decoder(self.device)
        self._reading = Budget(READ_BYTES)

    def load(self, plan: Iterable[Rows]) -> Generator[tuple[Rows, Batch], None, None]:
        labels = self._dataset.index(self._split).label
        with closing(self._from_device(plan) if self._held else self._from_workers(plan)) as source:
            for rows, pixels in source:
                yield rows, describe(rows, labels, self._finish(rows, pixels), self.device)

    def _finish(self, rows: Rows, pixels: torch.Tensor) -> torch.Tensor:
        if self._views is None:
            pixels = eval_crops(pixels, self._preprocessing) if self._small else pixels
            return normalize(pixels.permute(0, 3, 1, 2), self._preprocessing)
        pixels = training_crops(pixels, rows.positions, self._views) if self._small else pixels
        return finish(pixels, rows.positions, self._views, flipped=not self._small)

    def _from_device(self, plan: Iterable[Rows]) -> Generator[tuple[Rows, torch.Tensor], None, None]:
        """Each image is decoded when it is first needed, and then kept for as long as the dataset is."""
        form = self._preprocessing.window if self._as_stored else self._preprocessing
        splits, key = _HELD.setdefault(self._dataset, {}), (self._split, self.device, form)
        if key not in splits:
            count = len(self._dataset.index(self._split))
            with torch.inference_mode(False):  # or training could not add to what evaluation began
                pixels = torch.empty((count, *self._shape), dtype=torch.uint8, device=self.device)
            splits[key] = pixels, np.zeros(count, bool)
        pixels, decoded = splits[key]
        with closing(self._dataset.reader(self._split)) as reader:
            for rows in plan:
                if len(missing := np.unique(rows.samples[~decoded[rows.samples]])):
                    reader.prefetch(rows.upcoming)
                    fresh = send(self._stacked(reader.read(missing, rows.awaited)), torch.uint8, self.device)
                    pixels.index_copy_(0, send(missing, torch.int64, self.device), fresh)
                    decoded[missing] = True
                yield rows, pixels.index_select(0, send(rows.samples, torch.int64, self.device))

    def _stacked(self, files: list[bytes]) -> Pixels:
        """Small images that are to be cropped stay as stored. All others are as evaluation sees them."""
        if self._as_stored:
            return np.stack(
                [np.asarray(open_upright_rgb(data, self._preprocessing.window)) for data in files]
            )
        return np.stack([model_pixels(data, self._preprocessing) for data in files])

    def _from_workers(self, plan: Iterable[Rows]) -> Generator[tuple[Rows, torch.Tensor], None, None]:
        """Every call to CUDA is made here, in the caller's thread, so none can break into a graph capture."""
        copies = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        pool = ThreadPoolExecutor(max(self._workers, 1), "tdma-decode")
        reader, patience = self._dataset.reader(self._split), Stop()  # which lets a signal end a wait
        try:
            for job in self._ahead(iter(plan), lambda rows: self._submit(rows, reader, pool), reader):
                ready = [item for task in job.tasks for item in patience.result(task)]
                if self._decode_on_device and self._views:
                    yield job.rows, crop_views_on_device(ready, job.rows.positions, self._views, self.device)
                else:
                    yield job.rows, _copy(job.pixels, self.device, copies)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            reader.close()  # frees the workers that wait for a download
            pool.shutdown()

    def _ahead(
        self, plan: Iterator[Rows], submit: Callable[[Rows], "_Job"], reader: Reader
    ) -> Iterator["_Job"]:
        """Jobs in order, each submitted early enough that the workers stay busy."""
        jobs: deque[_Job] = deque()

        def has_room(rows: Rows) -> bool:
            # Reading past the shards that the cache has been told to hold would fetch them twice.
            tasks = sum(len(job.tasks) for job in jobs)
            idle = self._workers > 0 and (len(jobs) <= BATCHES_AHEAD or tasks < 3 * self._workers)
            return idle and set(rows.awaited).issubset(jobs[0].rows.upcoming if rows.awaited else ())

        for rows in plan:
            while jobs and not has_room(rows):
                reader.prefetch(jobs[0].rows.upcoming)
                yield jobs.popleft()
            if not jobs:
                reader.prefetch(rows.upcoming)
            jobs.append(submit(rows))
        while jobs:
            reader.prefetch(jobs[0].rows.upcoming)
            yield jobs.popleft()

    def _submit(self, rows: Rows, reader: Reader, pool: ThreadPoolExecutor) -> "_Job":
        shape = (0 if self._decode_on_device else len(rows.samples), *self._shape)
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        # A row counts for its share of a task at least, so that no task has more than TASK_ROWS.
        sizes = self._dataset.index(self._split).size[rows.samples].clip(min=TASK_BYTES // TASK_ROWS)
        parts, out = runs_within(sizes.tolist(), TASK_BYTES), pixels.numpy()
        return _Job(rows, pixels, [pool.submit(self._work, reader, rows, part, out[part]) for part in parts])

    def _work(self, reader: Reader, rows: Rows, part: slice, out: Pixels) -> list[Prepared]:
        """Fill `out`, or else return what the device is to finish."""
        samples, positions = rows.samples[part], rows.positions[part]
        with self._reading.room_for(int(self._dataset.index(self._split).size[samples].sum())):
            files = reader.read(samples, rows.awaited)
            if self._small or self._views is None:
                out[:] = self._stacked(files)
            elif self._decode_on_device:
                return prepare(files, positions, self._views)
            else:
                crop_views(files, positions, self._views, out)
        return []


@dataclass(frozen=True)
class _Job:
    rows: Rows
    pixels: torch.Tensor
    tasks: list[Future[list[Prepared]]]


_HELD: WeakKeyDictionary[Dataset, dict[Hashable, tuple[torch.Tensor, NDArray[np.bool_]]]]
_HELD = WeakKeyDictionary()


def _copy(pixels: torch.Tensor, device: torch.device, stream: torch.cuda.Stream | None) -> torch.Tensor:
    """On a stream of its own, the copy runs while the GPU is still busy with the step before."""
    if stream is None:
        return pixels.to(device)
    with torch.cuda.stream(stream):
        copied = pixels.to(device, non_blocking=True)
    main = torch.cuda.current_stream(device)
    main.wait_stream(stream)
    copied.record_stream(main)
    return copied
