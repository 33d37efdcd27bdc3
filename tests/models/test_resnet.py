import jax
import numpy as np
import pytest
from flax import nnx
from sklearn.datasets import load_sample_image

from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import CheckpointError
from jflaxit.models import ResNet18, ResNet50, hub_weights
from jflaxit.trainer.instances.fit import fine_tuning


@pytest.mark.extended
@pytest.mark.parametrize(("cls", "name"), [(ResNet18, "resnet18"), (ResNet50, "resnet50")])
def test_logits_match_torchvisions_on_timms_weights(cls, name):
    import torch
    import torchvision
    from safetensors.torch import load_file

    with torch.device("meta"):
        oracle = getattr(torchvision.models, name)().eval()
    oracle.load_state_dict(load_file(hub_weights(f"timm/{name}.a1_in1k")), assign=True)
    # One side is odd, where padding rules differ.
    pixels = np.stack(
        [load_sample_image(photo)[::2, ::3][:191, :200] for photo in ("china.jpg", "flower.jpg")]
    )
    preset = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    normalize = torchvision.transforms.Normalize(preset.mean, preset.std)
    with torch.no_grad():
        expected = oracle(normalize(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)).numpy()
    with jax.default_matmul_precision("float32"):
        logits = nnx.jit(lambda net, x: net(x))(cls.pretrained(), (pixels / 127.5 - 1).astype("float32"))
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.extended
def test_a_local_file_gives_a_new_head_and_another_networks_is_refused():
    path = hub_weights("timm/resnet18.a1_in1k")
    net = ResNet18.pretrained(3, weights=path)
    assert nnx.eval_shape(lambda net: net(np.zeros((2, 32, 32, 1), "float32")), net).shape == (2, 3)
    assert not net.bn1.use_running_average and net.bn1.mean[...].any()
    with pytest.raises(CheckpointError, match="does not fit this ResNet50"):
        ResNet50.pretrained(3, weights=path)


@pytest.mark.extended
def test_the_recipe_holds_the_early_stages_and_gives_the_late_ones_a_lower_rate(tmp_path):
    data = DataLoadersFactory.from_datasets((np.zeros((64, 8, 8, 3), "float32"), np.arange(64) % 2))
    data.num_class = 2
    trainer = fine_tuning(ResNet18.pretrained(2), data, tmp_path, 30, [])
    stages = {member.path[0] for member in trainer.opt_backbone.params.members}
    assert stages == {"layer3", "layer4"} and trainer.unfreeze_at == 11
    assert trainer.opt.lr / 20 < trainer.opt_backbone.lr < trainer.opt.lr / 5
    assert trainer.net.module.layer4.layers[0].bn1.use_running_average
