"""A hand-written Flax loop: split once, one donated jitted step, no wait inside an epoch, and no logs."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.race.clock import Clock
from benchmarks.race.data import Split
from benchmarks.race.runners.flax_parts import build_all, loss_of, metrics_of
from benchmarks.race.runners.gan_losses import both_losses, discriminator_loss, generator_loss
from benchmarks.race.workloads import LATENT, RATE, Workload

ADAM = optax.adam(RATE)


class Pure:
    """A module as functions of a dict that holds its parameters, layer state and Adam's moments."""

    def __init__(self, module: nnx.Module) -> None:
        self._training = nnx.graphdef(module)
        params, stats = (nnx.to_pure_dict(nnx.state(module, kind)) for kind in (nnx.Param, nnx.BatchStat))
        module.eval()
        self._evaluating = nnx.graphdef(module)
        self.initial = {"params": params, "stats": stats, "adam": ADAM.init(params)}

    def forward(self, state: dict, params: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        module = nnx.merge(self._training, params, state["stats"])
        return module(x), nnx.to_pure_dict(nnx.state(module, nnx.BatchStat))

    def evaluate(self, state: dict, x: jax.Array) -> jax.Array:
        return nnx.merge(self._evaluating, state["params"], state["stats"])(x)


def updated(state: dict, grads: Any, stats: Any) -> dict:
    updates, adam = ADAM.update(grads, state["adam"])
    return {"params": optax.apply_updates(state["params"], updates), "stats": stats, "adam": adam}


def single_steps(task: str, net: Pure) -> tuple[Any, Any]:
    def train(states: list[dict], x: jax.Array, labels: jax.Array, _: int) -> list[dict]:
        def loss(params: Any) -> Any:
            output, stats = net.forward(states[0], params, x)
            return loss_of(task, output, x, labels), stats

        return [updated(states[0], *jax.grad(loss, has_aux=True)(states[0]["params"]))]

    def valid(states: list[dict], x: jax.Array, labels: jax.Array, _: int) -> Any:
        return metrics_of(task, net.evaluate(states[0], x), x, labels)

    return train, valid


def gan_steps(generator: Pure, discriminator: Pure) -> tuple[Any, Any]:
    def noise(seed: int, count: int) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), (count, *LATENT))

    def train(states: list[dict], real: jax.Array, _: jax.Array, seed: int) -> list[dict]:
        g, d = states
        generate = partial(generator.forward, g, x=noise(seed, len(real)))
        fake, pull_back, stats = jax.vjp(generate, g["params"], has_aux=True)

        def score(params: Any, images: jax.Array) -> jax.Array:
            return discriminator.forward(d, params, images)[0]

        grads = jax.grad(lambda p: discriminator_loss(score(p, real), score(p, fake)))(d["params"])
        d = updated(d, grads, d["stats"])
        (grads,) = pull_back(jax.grad(lambda images: generator_loss(score(d["params"], images)))(fake))
        return [updated(g, grads, stats), d]

    def valid(states: list[dict], real: jax.Array, _: jax.Array, seed: int) -> Any:
        fake = generator.evaluate(states[0], noise(seed, len(real)))
        return both_losses(*(discriminator.evaluate(states[1], images) for images in (real, fake)))

    return train, valid


def run(workload: Workload, train: Split, valid: Split, clock: Clock) -> int:
    nets = [Pure(module) for module in build_all(workload)]
    steps = gan_steps(*nets) if workload.task == "generate" else single_steps(workload.task, *nets)
    train_step, valid_step = jax.jit(steps[0], donate_argnums=0), jax.jit(steps[1])
    states, rng, step = [net.initial for net in nets], np.random.default_rng(0), 0
    valid_batches = list(zip(*(np.split(array, workload.valid_steps) for array in valid), strict=True))
    while not clock.is_done:
        for rows in rng.permutation(workload.samples).reshape(workload.steps, -1):
            step += 1
            states = train_step(states, train[0].take(rows, 0), train[1].take(rows), step)
        metrics = jax.device_get([valid_step(states, *batch, i) for i, batch in enumerate(valid_batches)])
        clock.end_epoch(float(np.mean([batch["loss"] for batch in metrics])))
    return sum(leaf.size for state in states for leaf in jax.tree.leaves(state["params"]))
