"""One pass over a validation or test split, in which every sample counts once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jflaxit.engine import Emitted, Engine
from jflaxit.trainer.run.journal import Columns, Means, raise_failed_check
from jflaxit.trainer.run.shards import batches_for

#: Is given each batch as the loader made it, with the "details" that its step emitted.
Observer = Callable[[Any, Columns], None]

# Results are fetched this many calls late, so that the device never waits for the host.
_LAG = 2


def check_now(emitted: Emitted) -> None:
    """The sink for evaluation code of the user's own, which logs by itself."""
    for tag, columns in emitted.fetch():
        raise_failed_check(tag, columns, lambda row: "Evaluation")


def evaluate(
    engine: Engine,
    step: Callable[[Any], None],
    loader: Iterable[Any],
    between: Callable[[], None],
    observer: Observer | None = None,
) -> dict[str, float]:
    means = Means({})
    pending: deque[Emitted] = deque()
    batches: dict[int, Any] = {}

    def remembered() -> Iterator[Any]:
        for tick, batch in enumerate(batches_for(engine.placement, loader), 1):
            batches[tick] = batch
            yield batch

    def take(emitted: Emitted) -> None:
        for tag, columns in emitted.fetch():
            raise_failed_check(tag, columns, lambda row: f"Evaluation batch {emitted.first_tick + row}")
            if tag.kind == "metrics":
                means.add(columns, emitted.samples)
            elif tag.kind == "details" and observer:
                for row in range(emitted.steps):
                    batch = batches[emitted.first_tick + row]
                    observer(batch, {key: column[row] for key, column in columns.items()})
        for tick in [tick for tick in batches if tick < emitted.first_tick]:
            del batches[tick]

    def catch_up() -> None:
        while len(pending) > _LAG:
            take(pending.popleft())
        between()

    with engine.phase(training=False, sink=pending.append):
        engine.run(step, remembered(), catch_up)
    while pending:
        take(pending.popleft())
    return means.result()
