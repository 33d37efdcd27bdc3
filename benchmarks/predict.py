"""Time the prediction of a folder of images against the same network in PyTorch.

python benchmarks/predict.py resnet    # ResNet-18 on JPEGs of 500x375, resized to 160
python benchmarks/predict.py small     # ConvNet on JPEGs of 32x32

Each library runs in a new process, which loads the model and predicts the folder twice. PyTorch gets
channels-last tensors, inference mode, and the better of 0 and 2 loader workers.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

CASES = {"resnet": (256, (500, 375), 160), "small": (4096, (32, 32), 32)}
CLASSES = 10


def prepare(case, folder):
    from flax import nnx
    from PIL import Image
    from sklearn.datasets import load_sample_image

    from jflaxit import Model, Optimizer
    from jflaxit.dataset import ImageFolder
    from jflaxit.models import ConvNet, ResNet18
    from jflaxit.trainer.instances import FitClassTrainer

    count, (width, height), side = CASES[case]
    photo = load_sample_image("china.jpg")
    for index in range(count):
        top, left = index % (len(photo) - height), index * 7 % (photo.shape[1] - width)
        (place := folder / "images" / str(index % CLASSES)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo[top : top + height, left : left + width]).save(
            place / f"{index}.jpg", quality=90
        )
    module = ResNet18.pretrained(CLASSES) if case == "resnet" else ConvNet(CLASSES, rngs=nnx.Rngs(0))
    net, data = Model(module, verbose=False), ImageFolder(folder / "images", side)
    FitClassTrainer(
        folder / "run", 0, [], net, Optimizer(net.parameters(), "SGD", lr=0), data, CLASSES
    ).export()


def with_jflaxit(case, folder):
    from jflaxit import Predictor

    predictor = Predictor(folder / "run")
    return [lambda: predictor.predict(folder / "images").labels] * 2


def with_pytorch(case, folder):
    import torch
    from torch import nn
    from torchvision import datasets, models, transforms

    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)

    if case == "resnet":
        net = models.resnet18(num_classes=CLASSES)
    else:
        net = nn.Sequential(
            *(*block(3, 32), nn.MaxPool2d(2), *block(32, 64), *block(64, 64), nn.MaxPool2d(2)),
            *(*block(64, 128), nn.MaxPool2d(2), *block(128, 128)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES)),
        )
    net = net.eval().to(memory_format=torch.channels_last)
    side = CASES[case][2]
    steps = [transforms.Resize((side, side)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]

    @torch.inference_mode()
    def predict(workers):
        images = datasets.ImageFolder(folder / "images", transforms.Compose(steps))
        loader = torch.utils.data.DataLoader(images, 16 if case == "resnet" else 128, num_workers=workers)
        return torch.cat([net(x.to(memory_format=torch.channels_last)).softmax(1) for x, _ in loader]).argmax(
            1
        )

    return [lambda: predict(0), lambda: predict(0), lambda: predict(2)]


def measure(library, case, folder):
    times, start = [], time.perf_counter()
    for predict in {"jflaxit": with_jflaxit, "PyTorch": with_pytorch}[library](case, folder):
        assert len(predict()) == CASES[case][0]
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
    print(json.dumps([times[0], min(times[1:])]))


def main(case: str, library: str = "", folder: Path | None = None):
    if library:
        return measure(library, case, folder)
    with tempfile.TemporaryDirectory() as scratch:
        prepare(case, Path(scratch))
        for library in ("PyTorch", "jflaxit"):
            command = [sys.executable, __file__, case, "--library", library, "--folder", scratch]
            first, again = json.loads(subprocess.check_output(command))
            print(f"{library}: {first:.2f} s with imports and loading, {again:.2f} s again")


if __name__ == "__main__":
    typer.run(main)
