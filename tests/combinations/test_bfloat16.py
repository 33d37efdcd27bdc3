import numpy as np
import pytest
from flax import nnx

from jflaxit import Predictor
from jflaxit.dataset import DataLoadersFactory
from tests.combinations.runs import WganGp, images
from tests.helpers import blobs, classifier, gan, weights


def flatten(x):
    return x.reshape(len(x), -1)


def convolutional(rngs):
    start = nnx.Linear(5, 16, rngs=rngs), lambda x: x.reshape(-1, 2, 2, 4)
    generator = *start, nnx.ConvTranspose(4, 1, (3, 3), (2, 2), rngs=rngs), nnx.tanh
    critic = nnx.Conv(1, 4, (3, 3), 2, rngs=rngs), nnx.tanh, flatten, nnx.Linear(16, 1, rngs=rngs)
    return generator, critic


def changes(logdir, **options):
    """What three steps add to each kernel."""
    modules = [nnx.Sequential(*each) for each in convolutional(nnx.Rngs(0))]
    data = DataLoadersFactory.from_datasets(images(24), batch_size=8)
    trainer = gan(logdir, WganGp, 1, modules, data, {"lr": 0.01}, **options)
    before = weights(trainer.netG, trainer.netD)
    trainer.train()
    after = weights(trainer.netG, trainer.netD)
    assert {array.dtype.name for array in after.values()} == {"float32"}
    return {name: after[name] - before[name] for name in after if name.endswith("kernel")}


@pytest.mark.extended
def test_a_convolutional_wgan_gp_in_bfloat16_takes_the_steps_of_float32_to_its_rounding(tmp_path):
    exact = changes(tmp_path / "exact")
    for fast_cpu in (True, False):
        rounded = changes(tmp_path / str(fast_cpu), precision="bfloat16", fast_cpu=fast_cpu)
        errors = [np.linalg.norm(rounded[name] - exact[name]) / np.linalg.norm(exact[name]) for name in exact]
        assert min(errors) > 1e-4 and max(errors) < 0.03, errors


def test_the_predictor_of_a_bfloat16_run_gives_the_outputs_of_its_trainer(tmp_path):
    trainer = classifier(tmp_path, module=nnx.Linear(5, 3, rngs=nnx.Rngs(0)), precision="bfloat16")
    inputs = blobs()[0]
    np.testing.assert_allclose(
        Predictor(trainer.export())(inputs), trainer.predict(inputs), rtol=0, atol=1e-5
    )
