"""Run a model on Ray's workers. Ray schedules, batches and retries; each worker holds one Model."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np
import ray
from ray.data import ActorPoolStrategy, Dataset

import mindrt
from mindrt.errors import InputError
from mindrt.ir import Array
from mindrt.options import OptionKeywords, Options

__all__ = ["load", "predict"]

Batch = Mapping[str, Array]


def load(source: object, **options: Unpack[OptionKeywords]) -> mindrt.Model:
    """`mindrt.load` inside an actor or task. By default it takes one thread for each whole CPU that Ray gave it."""
    if options.get("threads") is None:
        options["threads"] = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
    return mindrt.load(source, **options)


def predict(
    dataset: Dataset,
    source: object,
    *,
    outputs: Sequence[str] | None = None,
    batch_size: int = 32,
    workers: int | None = None,
    num_cpus: float = 1,
    num_gpus: float = 0,
    **options: Unpack[OptionKeywords],
) -> Dataset:
    """`dataset` with a column added for each of the model's outputs. Columns feed the inputs of the same names.

    `workers` of None lets Ray size the pool. `num_cpus` and `num_gpus` are each worker's share.
    """
    Options.from_keywords(**options)  # so that a mistake is reported here, and not by a worker that cannot start
    if isinstance(source, str | os.PathLike) and os.path.exists(source):
        source = os.path.abspath(source)  # workers have working folders of their own
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(source, outputs, options),
        compute=ActorPoolStrategy(size=workers),
        batch_size=batch_size,
        batch_format="numpy",
        num_cpus=num_cpus,
        num_gpus=num_gpus,
    )


class Predictor:
    """One worker of `predict`."""

    def __init__(self, source: object, outputs: Sequence[str] | None, options: OptionKeywords) -> None:
        self.model = load(source, **options)
        self.outputs = outputs

    def __call__(self, batch: Batch) -> dict[str, Array]:
        feeds = {name: batch[name] for name in self.model.inputs if name in batch}
        ragged = any(column.dtype == object for column in feeds.values())
        return {**batch, **(self._run_by_shape(feeds) if ragged else self._run(feeds))}

    def _run(self, feeds: Batch) -> Batch:
        # Ray stores Python's numbers in 64 bits, whatever the model takes. As lists, they take the input's type.
        typed = {
            name: column if self.model.inputs[name].dtype in (None, column.dtype) else column.tolist()
            for name, column in feeds.items()
        }
        results = self.model.run(typed, outputs=self.outputs)
        rows = len(next(iter(feeds.values())))
        for name, result in results.items():
            if isinstance(result, list):
                result = results[name] = np.fromiter(result, object)
            if np.shape(result)[:1] != (rows,):
                raise InputError(
                    f"output {name!r} has the shape {list(np.shape(result))}, so it cannot be a column of {rows} rows. "
                    "List the others in `outputs`."
                )
        return results

    def _run_by_shape(self, feeds: Batch) -> Batch:
        """Rows of one shape run together. Padding them would need to know what the model ignores."""
        groups = defaultdict(list)
        for index, row in enumerate(zip(*feeds.values(), strict=True)):
            groups[tuple(map(np.shape, row))].append(index)
        columns: dict[str, Array] = defaultdict(lambda: np.empty(sum(map(len, groups.values())), object))
        for indices in groups.values():
            group = {name: np.stack(list(column[indices])) for name, column in feeds.items()}
            for name, result in self._run(group).items():
                for index, cell in zip(indices, result, strict=True):
                    columns[name][index] = cell
        return columns
