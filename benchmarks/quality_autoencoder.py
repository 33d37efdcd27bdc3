"""Train the Fashion autoencoder with its defaults, and compare it with PCA of the same code size.

python benchmarks/quality_autoencoder.py FASHION_MNIST_FOLDER
"""

import time
from pathlib import Path

import numpy as np
import typer
from sklearn.decomposition import PCA

from jflaxit.trainer.instances import start_fashionAutoencoderTrainer
from jflaxit.trainer.instances.fashion_autoencoder import CODE_SIZE


def rows_of(loader):
    return np.concatenate([images.reshape(len(images), -1) for images, _ in loader])


def main(data: Path, logdir: Path = Path("log/quality_autoencoder")):
    start = time.perf_counter()
    trainer = start_fashionAutoencoderTrainer(logdir=logdir, data=data, resume=True)
    print(f"Trained in {time.perf_counter() - start:.0f} s, {time.process_time():.0f} s of CPU")
    pca = PCA(CODE_SIZE, svd_solver="covariance_eigh").fit(rows_of(trainer.datasets.loader_train))
    valid = rows_of(trainer.datasets.loader_valid)
    ours = trainer.history["Valid"]["MSE"][-1]
    linear = np.mean((pca.inverse_transform(pca.transform(valid)) - valid) ** 2)
    print(f"Validation MSE: autoencoder {ours:.4f}, PCA {linear:.4f}, ratio {ours / linear:.2f}")


if __name__ == "__main__":
    typer.run(main)
