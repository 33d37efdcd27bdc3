import os
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx
from PIL import Image
from safetensors.numpy import save_file
from sklearn.datasets import load_sample_image

from jflaxit import Model
from jflaxit.assessment import FID_score, InceptionExtractor, feature_statistics
from jflaxit.errors import CheckpointError, MissingDataError
from jflaxit.models import hub_weights, load_torch_weights


def photos(side):
    """Five crops of two real photographs."""
    china, flower = load_sample_image("china.jpg"), load_sample_image("flower.jpg")
    corners = [(china, 0), (china, 100), (china, 200), (flower, 0), (flower, 150)]
    return np.stack([photo[50 : 50 + side, left : left + side] for photo, left in corners])


@pytest.mark.extended
def test_inception_features_match_torchvision():
    import torch
    import torchvision
    from safetensors.torch import load_file

    oracle = torchvision.models.inception_v3(
        aux_logits=False, init_weights=False, transform_input=True
    ).eval()
    stored = load_file(hub_weights("timm/inception_v3.tv_in1k"))
    oracle.load_state_dict({name: array for name, array in stored.items() if "AuxLogits" not in name})
    stages = {}
    for dim, layer in {192: oracle.maxpool2, 2048: oracle.avgpool}.items():
        layer.register_forward_hook(
            lambda _, __, out, dim=dim: stages.update({dim: out.mean((2, 3)).numpy()})
        )

    # Enlarged from grey floats in [-1, 1], and reduced from RGB bytes; each with a short last batch.
    for images in (photos(64)[:3, ..., :1] / 127.5 - 1, photos(360)[2:]):
        unit = torch.tensor(
            images / 255 if images.dtype == np.uint8 else (images + 1) / 2, dtype=torch.float32
        )
        unit = torch.nn.functional.interpolate(unit.permute(0, 3, 1, 2), 299, mode="bilinear", antialias=True)
        preset = torchvision.models.Inception_V3_Weights.IMAGENET1K_V1.transforms()
        with torch.no_grad():
            oracle(torchvision.transforms.Normalize(preset.mean, preset.std)(unit.expand(-1, 3, -1, -1)))
        for dim in (192, 2048):
            ours = feature_statistics(images, InceptionExtractor(dim), batch_size=2).sample
            np.testing.assert_allclose(ours, stages[dim], atol=1e-3, rtol=0)


@pytest.mark.extended
def test_default_fid_is_zero_between_a_folder_and_the_same_images_as_floats(tmp_path):
    images = photos(96)[:4]
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    real = feature_statistics(tmp_path, batch_size=2)
    same, dark = (FID_score(x, real, batch_size=2) for x in (images / 127.5 - 1, images // 4))
    assert same.name == "FID_inception_v3"
    assert same < 1e-4 and dark > 10


@pytest.mark.extended
def test_offline_without_weights_the_error_says_what_to_fetch(tmp_path):
    code = "from jflaxit.models import hub_weights; hub_weights('timm/inception_v3.tv_in1k')"
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "MissingDataError" in result.stderr and "resolve/main/model.safetensors" in result.stderr


@pytest.mark.extended
def test_imported_layers_compute_what_pytorch_does(tmp_path):
    import torch
    from torch import nn

    torch.manual_seed(0)
    oracle = nn.Sequential(
        nn.Conv2d(4, 6, (3, 2), groups=2), nn.BatchNorm2d(6), nn.ReLU(), nn.ConvTranspose2d(6, 6, (2, 3), 2)
    )
    x = torch.randn(2, 4, 7, 7)
    oracle(x)
    save_file({name: array.numpy() for name, array in oracle.state_dict().items()}, tmp_path / "w")
    expected = oracle.eval()(x).detach().permute(0, 2, 3, 1)
    for flipped in (False, True):
        rngs = nnx.Rngs(0)
        module = nnx.Sequential(
            nnx.Conv(4, 6, (3, 2), padding="VALID", feature_group_count=2, rngs=rngs),
            nnx.BatchNorm(6, use_running_average=True, rngs=rngs),
            nnx.relu,
            nnx.ConvTranspose(6, 6, (2, 3), 2, padding="VALID", transpose_kernel=flipped, rngs=rngs),
        )
        load_torch_weights(module, tmp_path / "w")
        np.testing.assert_allclose(module(x.permute(0, 2, 3, 1).numpy()), expected, atol=1e-5)


class TwoLayers(nnx.Module):
    def __init__(self):
        zeros = {"kernel_init": nnx.initializers.zeros, "use_bias": False, "rngs": nnx.Rngs(0)}
        self.body, self.fc = nnx.Linear(2, 3, **zeros), nnx.Linear(3, 5, **zeros)


def test_weights_that_do_not_fit_are_named_and_change_nothing(tmp_path):
    body = np.arange(6, dtype=np.float32).reshape(3, 2)
    save_file({"net.body.weight": body, "net.fc.weight": np.ones((9, 3), np.float32)}, tmp_path / "w")
    module = TwoLayers()
    with pytest.raises(CheckpointError, match=r"body.weight is not in the file.*net.fc.weight is not in the"):
        load_torch_weights(module, tmp_path / "w")
    with pytest.raises(CheckpointError, match=r"fc.weight has shape \(3, 9\)"):
        load_torch_weights(module, tmp_path / "w", rename=lambda name: name.removeprefix("net."))
    with pytest.raises(CheckpointError, match=r"rename gives 2 arrays the name body\.weight"):
        load_torch_weights(module, tmp_path / "w", skip=["fc"], rename=lambda name: "body.weight")
    with pytest.raises(CheckpointError, match="has PyTorch's names"):
        Model(module).load_weights({"body.weight": body, "fc.kernel": np.ones((3, 5))}, strict=False)
    assert not module.body.kernel[...].any()

    load_torch_weights(module, tmp_path / "w", skip="fc", rename=lambda name: name.removeprefix("net."))
    np.testing.assert_array_equal(module.body.kernel[...], body.T)


def test_a_missing_or_foreign_file_is_refused(tmp_path):
    with pytest.raises(MissingDataError, match="no weights file"):
        load_torch_weights(TwoLayers(), tmp_path / "w.pth")
    (tmp_path / "w.pth").write_bytes(b"PK\x03\x04 a zip archive, as torch.save writes")
    with pytest.raises(CheckpointError, match="safetensors"):
        load_torch_weights(TwoLayers(), tmp_path / "w.pth")
