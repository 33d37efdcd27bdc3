"""Keras 3 on JAX: `fit` on arrays, with no progress bar, logs or checkpoints."""

from functools import partial
from math import gcd
from typing import Any

import jax
import keras

from benchmarks.race import layers
from benchmarks.race.clock import Clock
from benchmarks.race.data import Split, initial_weights
from benchmarks.race.runners.gan_losses import both_losses, discriminator_loss, generator_loss
from benchmarks.race.workloads import LATENT, MOST_EPOCHS, RATE, Workload


def _convolution(layer: layers.Conv) -> Any:
    options = {
        "strides": layer.stride,
        "padding": "same" if layer.padded else "valid",
        "use_bias": layer.bias,
    }
    if layer.depthwise:
        return keras.layers.DepthwiseConv2D(layer.kernel, depthwise_initializer=initial_weights, **options)
    plain = keras.layers.Conv1D if len(layer.kernel) == 1 else keras.layers.Conv2D
    kind = keras.layers.Conv2DTranspose if layer.transposed else plain
    return kind(layer.outputs, layer.kernel, kernel_initializer=initial_weights, **options)


def _layer(layer: layers.Layer) -> Any:
    match layer:
        case layers.Dense():
            return keras.layers.Dense(layer.outputs, kernel_initializer=initial_weights)
        case layers.Conv():
            return _convolution(layer)
        case layers.Embed(tokens, outputs):
            return keras.layers.Embedding(tokens, outputs, embeddings_initializer=initial_weights)
        case layers.BatchNorm():
            return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        case layers.Relu(leak):
            return keras.layers.LeakyReLU(leak) if leak else keras.layers.Activation("relu")
        case layers.MaxPool():
            return keras.layers.MaxPooling2D()
        case layers.MeanOverImage():
            return keras.layers.GlobalAveragePooling2D()
        case layers.MaxOverSequence():
            return keras.layers.GlobalMaxPooling1D()
        case layers.Flatten():
            return keras.layers.Flatten()
        case layers.Residual(body, shortcut):
            return lambda x: _apply(body, x) + _apply(shortcut, x)


def _apply(network: layers.Network, x: Any) -> Any:
    for layer in network:
        x = _layer(layer)(x)
    return x


def build(network: layers.Network, shape: layers.Shape, dtype: str = "float32") -> Any:
    inputs = keras.Input(shape, dtype=dtype)
    return keras.Model(inputs, _apply(network, inputs))


def adam() -> Any:
    return keras.optimizers.Adam(RATE, epsilon=1e-8)


class Gan(keras.Model):
    """Keras has no GAN trainer, so this overrides its stateless steps.

    One Adam holds the moments of both networks, and each of the two updates keeps only its own part.
    """

    def __init__(self, generator: Any, discriminator: Any) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.seeds = keras.random.SeedGenerator(0)
        self.means = {name: keras.metrics.Mean(name) for name in ("loss", "generator")}
        self.built = True

    @property
    def metrics(self) -> list[Any]:
        return list(self.means.values())

    def _generate(self, weights: list, others: list, count: int, training: bool) -> Any:
        mapping = zip(self.variables_in_state, [*weights, *others], strict=True)
        with keras.StatelessScope(list(mapping)) as scope:
            fake = self.generator(keras.random.normal((count, *LATENT), seed=self.seeds), training=training)
        return fake, [scope.get_current_value(variable) for variable in self.non_trainable_variables]

    @property
    def variables_in_state(self) -> list[Any]:
        return [*self.generator.trainable_variables, *self.non_trainable_variables]

    def _score(self, weights: list, images: jax.Array) -> jax.Array:
        return self.discriminator.stateless_call(weights, [], images)[0]

    def _halves(self, weights: list) -> tuple[list, list]:
        count = len(self.generator.trainable_variables)
        return weights[:count], weights[count:]

    def _track(self, totals: list, losses: dict[str, jax.Array]) -> tuple[dict, list]:
        with keras.StatelessScope(list(zip(self.metrics_variables, totals, strict=True))) as scope:
            logs = {name: self.means[name](loss) for name, loss in losses.items()}
        return logs, [scope.get_current_value(variable) for variable in self.metrics_variables]

    def train_step(self, state: tuple, batch: Any) -> tuple[dict, tuple]:
        real = keras.utils.unpack_x_y_sample_weight(batch)[0]
        weights, others, moments, totals = state
        g, d = self._halves(weights)
        generate = partial(self._generate, others=others, count=len(real), training=True)
        fake, pull_back, others = jax.vjp(generate, g, has_aux=True)
        d_loss, d_grads = jax.value_and_grad(
            lambda d: discriminator_loss(self._score(d, real), self._score(d, fake))
        )(d)
        # XLA drops the generator's half of this update as unused, and merges the other half with its repeat.
        _, d = self._halves(self.optimizer.stateless_apply(moments, g + d_grads, weights)[0])
        g_loss, to_fake = jax.value_and_grad(lambda images: generator_loss(self._score(d, images)))(fake)
        weights, moments = self.optimizer.stateless_apply(moments, pull_back(to_fake)[0] + d_grads, weights)
        logs, totals = self._track(totals, {"loss": d_loss, "generator": g_loss})
        return logs, (weights, others, moments, totals)

    def test_step(self, state: tuple, batch: Any) -> tuple[dict, tuple]:
        real = keras.utils.unpack_x_y_sample_weight(batch)[0]
        weights, others, totals = state
        g, d = self._halves(weights)
        fake, others = self._generate(g, others, len(real), training=False)
        logs, totals = self._track(totals, both_losses(self._score(d, real), self._score(d, fake)))
        return logs, (weights, others, totals)


def run(workload: Workload, train: Split, valid: Split, clock: Clock) -> int:
    keras.utils.set_random_seed(0)
    model = build(workload.networks[-1], train[0].shape[1:], train[0].dtype.name)
    objective: dict[str, Any] = {}
    data: list[tuple] = [train, valid]
    if workload.task == "classify":
        objective = {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
        objective["metrics"] = ["accuracy"]
    elif workload.task == "reconstruct":
        objective, data = {"loss": "mse"}, [(x, x) for x, _ in data]
    else:
        model, data = Gan(build(workload.networks[0], LATENT), model), [(x,) for x, _ in data]
    # A remainder would compile a second step.
    at_once = gcd(workload.keras_steps_per_execution, workload.steps, workload.valid_steps)
    model.compile(adam(), jit_compile=True, steps_per_execution=at_once, **objective)

    def end_epoch(_: int, logs: dict[str, float]) -> None:
        clock.end_epoch(logs["val_loss"])
        model.stop_training = clock.is_done

    model.fit(
        *data[0],
        batch_size=workload.batch,
        epochs=MOST_EPOCHS,
        validation_data=data[1],
        verbose=0,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)],
    )
    return sum(weight.value.size for weight in model.trainable_weights)
