"""Train the Fashion GAN with its defaults, and let a classifier sort 10,000 of its samples.

python benchmarks/quality_gan.py FASHION_MNIST_FOLDER
"""

import time
from pathlib import Path

import numpy as np
import typer

from jflaxit.assessment import FID_score
from jflaxit.trainer.instances import start_fashionClassTrainer, start_fashionGenerateGanTrainer


def main(data: Path, logdir: Path = Path("log/quality_gan")):
    start = time.perf_counter()
    gan = start_fashionGenerateGanTrainer(logdir=logdir / "gan", data=data, resume=True)
    print(f"Trained in {time.perf_counter() - start:.0f} s, {time.process_time():.0f} s of CPU")
    judge = start_fashionClassTrainer(nepochs=1, logdir=logdir / "classifier", data=data, resume=True)
    print(f"The classifier's accuracy: {judge.history['Valid']['ACC'][-1]:.3f}")

    gan.netG.eval()
    judge.net.eval()
    noise = np.random.default_rng(0).normal(size=(20, 500, *gan.latent_shape)).astype(np.float32)
    fakes = [np.asarray(gan.netG(batch)) for batch in noise]
    classes = np.concatenate([judge.net(batch).argmax(-1) for batch in fakes])
    for label, name in enumerate(gan.datasets.class_names):
        print(f"{name:12} {np.mean(classes == label):.1%}")

    def classifier_features(images):
        return judge.net.body(images).mean((1, 2))

    for name, images in [("samples", fakes), ("training images", gan.datasets.loader_train)]:
        score = FID_score(
            images, gan.datasets.loader_valid, classifier_features, batch_size=500, max_samples=10_000
        )
        print(f"{score.name} of 10,000 {name} against the validation images: {score:.4f}")


if __name__ == "__main__":
    typer.run(main)
