"""Small networks that train from scratch in minutes on a CPU: for images, texts and tables."""

import jax
import jax.numpy as jnp
from flax import nnx


class ConvNet(nnx.Module):
    """Five convolutions, for images of any size. Those above 48 pixels are first halved by more of them."""

    def __init__(self, num_class: int, size: int = 32, channels: int = 3, *, rngs: nnx.Rngs) -> None:
        def block(inputs: int, outputs: int, stride: int = 1) -> list:
            conv = nnx.Conv(inputs, outputs, (3, 3), stride, use_bias=False, rngs=rngs)
            return [conv, nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs), nnx.relu]

        layers = block(channels, 32, stride=2 if size > 48 else 1)
        while (size := size // 2) > 48:
            layers += block(32, 32, stride=2)
        self.body = nnx.Sequential(
            *(*layers, _halve),
            *(*block(32, 64), *block(64, 64), _halve),
            *(*block(64, 128), _halve, *block(128, 128)),
        )
        self.head = nnx.Linear(128, num_class, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.body(images).mean((1, 2)))


def _halve(x: jax.Array) -> jax.Array:
    return nnx.max_pool(x, (2, 2), (2, 2)) if min(x.shape[1:3]) > 1 else x


class TextNet(nnx.Module):
    """Reads three words at a time, and keeps the strongest and the mean response over the text."""

    def __init__(self, vocab_size: int, num_class: int, *, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocab_size, 128, rngs=rngs)
        self.conv = nnx.Conv(128, 256, (3,), rngs=rngs)
        self.drop_words = nnx.Dropout(0.15, broadcast_dims=(2,), rngs=rngs)
        self.dropout = nnx.Dropout(0.4, rngs=rngs)
        self.head = nnx.Linear(256 + 128, num_class, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        is_word = (ids > 0)[..., None]
        words = self.drop_words(self.embed(ids)) * is_word
        phrases = (nnx.relu(self.conv(words)) * is_word).max(1)
        topic = words.sum(1) / jnp.sqrt(is_word.sum(1) + 1)
        return self.head(self.dropout(jnp.concatenate([phrases, topic], -1)))


class TableNet(nnx.Module):
    """Two hidden layers. For a regression, `mean` and `std` put the output in the target's units."""

    def __init__(
        self, num_features: int, outputs: int, mean: float = 0.0, std: float = 1.0, *, rngs: nnx.Rngs
    ) -> None:
        self.mean, self.std = mean, std
        self.first, self.second = nnx.Linear(num_features, 128, rngs=rngs), nnx.Linear(128, 128, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(128, outputs, rngs=rngs)

    def __call__(self, features: jax.Array) -> jax.Array:
        hidden = nnx.relu(self.second(nnx.relu(self.first(features))))
        # Only before the head: ahead of a ReLU, dropout shifts the mean output, and predictions shrink.
        return self.head(self.dropout(hidden)) * self.std + self.mean
