"""The least-squares GAN's losses, from the discriminator's scores. They need only an array's operators."""

from typing import Any


def discriminator_loss(real: Any, fake: Any) -> Any:
    return (((real - 1) ** 2).mean() + (fake**2).mean()) / 2


def generator_loss(fake: Any) -> Any:
    return ((fake - 1) ** 2).mean() / 2


def both_losses(real: Any, fake: Any) -> dict[str, Any]:
    return {"loss": discriminator_loss(real, fake), "generator": generator_loss(fake)}
