"""Train the colouring pix2pix with its defaults, and compare it with leaving the images grey.

python benchmarks/quality_pix2pix.py CIFAR10_OR_IMAGE_FOLDER
"""

import time
from pathlib import Path

import typer

from jflaxit.trainer.instances import start_cifarPix2pixGanTrainer


def main(data: Path, logdir: Path = Path("log/quality_pix2pix")):
    start = time.perf_counter()
    trainer = start_cifarPix2pixGanTrainer(logdir=logdir, data=data, resume=True)
    print(f"Trained in {time.perf_counter() - start:.0f} s, {time.process_time():.0f} s of CPU")
    ours, grey = (trainer.history["Valid"][key][-1] for key in ("L1", "L1_grey"))
    print(f"Validation L1: coloured {ours:.4f}, grey {grey:.4f}, ratio {ours / grey:.2f}")


if __name__ == "__main__":
    typer.run(main)
