"""Runs with sharded averages on four devices: python -m tests.combinations.averaging_job FOLDER."""

import sys
from pathlib import Path

import jax
import numpy as np

from tests.combinations.runs import Case, build, images, interrupt, state

CASE = Case(ema=0.8, accumulate=3)
INPUTS = images(5, 2)[0]


def main(folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    options = {"devices": range(4), "shard_weights": True}
    interrupt(build(CASE, folder / "run", stop=5, **options))
    trainer = build(CASE, folder / "run", **options)
    trainer.train(resume=True)
    trainer.net.save_weights(folder / "weights.safetensors")
    shard = trainer.opt.averages["body.kernel"].value.addressable_shards[0].data
    np.savez(folder / "results.npz", outputs=trainer.predict(INPUTS), shard=shard, **state(trainer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
