import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from monai.networks.nets import DynUNet, SegResNet

from analysis.errors import InputError
from cspca.networks import OwnNetwork, RefinedNetwork

LAYERS = ["up_layers.2", "up_layers.1", "up_layers.0"]


def segresnet(in_channels=3, out_channels=2):
    return SegResNet(in_channels=in_channels, out_channels=out_channels, blocks_down=(1, 1, 1, 1))


def wrap(network=None, layers=LAYERS, probe_shape=(8, 16, 16), **settings):
    return OwnNetwork(network or segresnet(), layers, probe_shape=probe_shape, **settings)


@pytest.fixture
def image():
    torch.manual_seed(0)
    return torch.randn(1, 3, 8, 16, 24)


def test_gives_the_networks_logits_and_layers(image):
    own = wrap()
    logits, *decoder = own.features(image)
    assert own.feature_channels == (8, 16, 32)
    assert [each.shape[1:] for each in decoder] == [(8, 8, 16, 24), (16, 4, 8, 12), (32, 2, 4, 6)]
    assert torch.equal(logits, own.network(image))
    assert torch.equal(logits, own.network.conv_final(decoder[0]))
    assert torch.equal(logits, RefinedNetwork(own)(image))


def test_channel_order_and_a_single_output(image):
    own = wrap(segresnet(2, 1), channels=["adc", "t2w"])
    expected = own.network(torch.stack([image[:, 2], image[:, 0]], dim=1)).sigmoid()
    torch.testing.assert_close(own(image).softmax(1)[:, 1:], expected)


def test_a_copy_is_independent(image):
    own = wrap()
    before, twin = own.features(image), copy.deepcopy(own)
    torch.nn.init.normal_(twin.network.convInit.conv.weight)
    assert not torch.equal(twin.features(image).dec2, before.dec2)
    assert torch.equal(own.features(image).dec2, before.dec2)


def test_threads_get_their_own_features(image):
    own, images = wrap(), [image + shift for shift in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(own.features, images))
    torch.testing.assert_close(found, [own.features(each) for each in images])


@torch.no_grad()
def test_logits_keep_float32_precision_under_autocast(image):
    own = wrap()
    with torch.autocast("cpu", torch.bfloat16):
        logits = own(image)
    assert not torch.equal(logits, logits.bfloat16().float())
    assert 0 < (logits - own(image)).abs().mean() < 0.05


@pytest.mark.parametrize("key", [None, "model"])
def test_loads_the_users_weights(tmp_path, image, key):
    trained = segresnet()
    torch.save({key: trained.state_dict()} if key else trained.state_dict(), tmp_path / "mine.pt")
    assert torch.equal(wrap(weights=tmp_path / "mine.pt", weights_key=key)(image), trained(image))


@pytest.mark.parametrize(
    ("content", "key", "message"),
    [
        (lambda: dict(list(segresnet().state_dict().items())[1:]), None, "Missing key"),
        (lambda: {"model": segresnet().state_dict()}, None, "weights_key"),
        (lambda: {"model": {}}, "net", "no entry 'net'"),
        (segresnet, None, "more than tensors"),
        (None, None, "No such file"),
    ],
)
def test_refuses_unusable_weights(tmp_path, content, key, message):
    if content:
        torch.save(content(), tmp_path / "mine.pt")
    with pytest.raises(InputError, match=f"(?s)mine.pt.*{message}"):
        wrap(weights=tmp_path / "mine.pt", weights_key=key)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": ["up_layer.2", *LAYERS[1:]]}, "no layer 'up_layer.2'; it has up_layers.2"),
        ({"layers": LAYERS[:2]}, "three different layers"),
        ({"layers": LAYERS[::-1]}, "finest to coarsest"),
        ({"layers": ["up_layers", *LAYERS[1:]]}, "ran 0 times"),
        ({"channels": ["t2w", "dwi", "adc"]}, "t2w, hbv, adc"),
        ({"channels": ["t2w", "adc"]}, "cannot take 2 channels"),
        ({"probe_shape": (9, 9, 9)}, "probe_shape"),
        ({"network": segresnet(3, 3)}, "1 or 2 channels"),
    ],
)
def test_mistakes_are_explained(settings, message):
    with pytest.raises(InputError, match=message):
        wrap(**settings)


def test_deep_supervision_works_frozen_and_is_refused_in_training(image):
    network = DynUNet(3, 3, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[4] * 4, deep_supervision=True)
    own = wrap(network, ["upsamples.2", "upsamples.1", "upsamples.0"])
    with pytest.raises(InputError, match="deep supervision"):
        own(image)
    assert torch.equal(RefinedNetwork(own).train()(image), network(image))


@pytest.mark.parametrize(
    "other", [{"channels": ["t2w", "adc", "hbv"]}, {"layers": ["convInit", *LAYERS[1:]]}]
)
def test_weights_refuse_other_wiring(other):
    with pytest.raises(InputError, match="other decoder_layers or channels"):
        RefinedNetwork(wrap(**other)).load_state_dict(RefinedNetwork(wrap()).state_dict())
