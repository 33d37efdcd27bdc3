"""A module as the moving average of another."""

from typing import Any

from flax import nnx

from jflaxit.errors import ConfigError
from jflaxit.model.binding import dotted


def move_towards(follower: nnx.Module, leader: nnx.Module, decay: Any) -> None:
    """The leader may have further layers, such as BYOL's predictor."""
    mine, theirs = (
        {path: leaf[...] for path, leaf in nnx.to_flat_state(nnx.state(each, (nnx.Param, nnx.BatchStat)))}
        for each in (follower, leader)
    )
    is_copy = isinstance(decay, int | float) and decay == 0
    for path, value in mine.items():
        if path not in theirs or theirs[path].shape != value.shape:
            raise ConfigError(
                f"The follower has {dotted(path)} of shape {value.shape}, and the leader has not. Give both "
                "the same layers under the same names."
            )
        if value.dtype.itemsize < 4 and not is_copy:
            raise ConfigError(
                f"The follower's {dotted(path)} is {value.dtype}, which would round its small moves away. "
                "Build the follower with float32 parameters."
            )
    moved = {path: (decay * a + (1 - decay) * theirs[path]).astype(a.dtype) for path, a in mine.items()}
    nnx.update(follower, nnx.from_flat_state(moved))
