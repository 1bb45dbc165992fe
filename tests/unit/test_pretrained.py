"""Loading weights and freezing layers, in one process."""

import json
import struct
from types import SimpleNamespace

import gluondist
import mxnet as mx
import numpy as np
import pytest
import safetensors.numpy
from gluondist import Pretrained, ResNet, TrainingError, freeze, vision
from gluondist.pretrained import configs, hub
from gluondist.vision import starting
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from support.published import MEAN, STD, write_model

X = nd.array(np.random.RandomState(0).randn(4, 3, 8, 8))


class Small(nn.HybridBlock):
    def __init__(self, classes=3, width=4):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2D(width, 3), nn.BatchNorm()
        self.conv10, self.bn10 = nn.Conv2D(4, 3), nn.BatchNorm()
        self.fc = nn.Dense(classes)
        self.initialize(mx.init.Normal(0.3))

    def hybrid_forward(self, F, x):
        return self.fc(self.bn10(self.conv10(F.relu(self.bn1(self.conv1(x))))))


def used(net):
    net.hybridize(static_alloc=True, static_shape=True)
    net(X).wait_to_read()
    return net


def values(net):
    return {name: p.data().asnumpy() for name, p in net._collect_params_with_prefix().items()}


def same(first, second):
    return {name for name, array in first.items() if np.array_equal(array, second[name])}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("published"))
    return Pretrained(folder / "model.safetensors")


def test_timms_file_fills_our_resnet_and_gluons_alike_but_not_a_look_alike(published):
    assert (published.model, published.size) == ("resnet18", 40)
    assert (published.mean, published.std) == (MEAN, STD)
    pictures, scores = nd.array(np.random.RandomState(0).randn(1, 3, 40, 40)), []
    for net in (ResNet("resnet18", 7), gluon.model_zoo.vision.resnet18_v1(classes=7)):
        net.initialize(mx.init.Zero())
        assert published.load_into(net) == []
        scores.append(net(pictures).asnumpy())
    assert scores[0].std() > 1
    np.testing.assert_allclose(*scores, atol=1e-3)
    with pytest.raises(TrainingError, match=r"resnet50_v1.* stride in another convolution"):
        published.load_into(gluon.model_zoo.vision.resnet50_v1())


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"architecture": "resnet50d"}, "resnet50d"),
        ({"architecture": "resnetblur50"}, "resnetblur50"),
        ({"architecture": "resnet18", "global_pool": "max"}, "global_pool='max'"),
        ({"architecture": "resnet18", "model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"architecture": "resnet50", "model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"architecture": "resnet50", "model_args": {"aa_layer": "blur"}}, "aa_layer='blur'"),
        ({"model_type": "vit"}, "vit"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
    ],
)
def test_an_architecture_that_we_lack_is_named(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(TrainingError, match=f"architecture is .*{named}"):
        Pretrained(tmp_path)


def test_settings_that_change_no_score_are_let_through():
    arguments = {"drop_path_rate": 0.1, "act_layer": "ReLU"}
    assert configs.architecture({"architecture": "resnet34", "model_args": arguments}) == "resnet34"


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_half_precision_is_read(tmp_path, kind):
    weight = np.float32([[1.5, -0.25], [3, 0]])
    data = (weight.astype("<f2") if kind == "F16" else weight.view("<u2")[:, 1::2]).tobytes()
    header = json.dumps({"weight": {"dtype": kind, "shape": [2, 2], "data_offsets": [0, 8]}})
    (tmp_path / "w.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header.encode() + data
    )
    net = nn.Dense(2, use_bias=False)
    net.initialize()
    Pretrained(tmp_path / "w.safetensors").load_into(net)
    assert np.array_equal(net.weight.data().asnumpy(), weight)


@pytest.mark.parametrize("way", ["save_parameters", "export", "checkpoint"])
def test_each_of_gluons_files_fills_a_network_made_later(tmp_path, way):
    first = used(Small())
    if way == "checkpoint":
        checkpoints = gluondist.Checkpoints(tmp_path, first)
        checkpoints.save(1)
        checkpoints.close()
    else:
        getattr(first, way)(str(tmp_path / "a"))
    second = Small()  # with other numbers in its names, and its shapes still deferred
    name = {"save_parameters": "a", "export": "a-0000.params", "checkpoint": ""}[way]
    Pretrained(tmp_path / name).load_into(second)
    assert same(values(first), values(second)) == values(first).keys()


def test_a_head_is_kept_reordered_or_replaced(tmp_path, capsys):
    first = used(Small())
    first.export(str(tmp_path / "model"))
    (tmp_path / "model.json").write_text(json.dumps({"classes": ["ant", "bee", "cat"]}))
    source, head = Pretrained(tmp_path), values(first)["fc.weight"]

    net = used(Small())
    assert source.load_into(net, ["cat", "ant", "bee"]) == []
    assert np.array_equal(values(net)["fc.weight"], head[[2, 0, 1]])
    assert "in another order" in capsys.readouterr().out
    for classes, why in ((["ant", "bee", "dog"], "such as 'cat'"), (["a", "b"], "has 3 classes")):
        net = used(Small(len(classes)))
        before = values(net)
        assert source.load_into(net, classes) == [net.fc.weight, net.fc.bias]
        assert np.array_equal(values(net)["fc.weight"], before["fc.weight"])
        assert np.array_equal(values(net)["conv10.weight"], values(first)["conv10.weight"])
        said = capsys.readouterr().out
        assert "loaded 12 of 14" in said and "(fc.weight, fc.bias)" in said and why in said


def test_any_other_mismatch_is_named_and_changes_nothing(tmp_path):
    used(Small()).save_parameters(str(tmp_path / "a.params"))
    source, wider, longer = Pretrained(tmp_path / "a.params"), used(Small(width=5)), Small()
    before = values(wider)
    with pytest.raises(TrainingError, match=r"conv1.weight is \(4, 3, 3, 3\) there and \(5,"):
        source.load_into(wider)
    assert same(before, values(wider)) == before.keys()
    longer.more = nn.BatchNorm()
    with pytest.raises(TrainingError, match=r"missing from it: more.gamma"):
        source.load_into(longer)
    with pytest.raises(TrainingError, match=r"no place in the network: bn1.beta"):
        source.load_into(nn.Dense(3))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.params", None, "no such file or folder on"),
        ("a.params", b"", "damaged"),
        ("a.params", b"version https://git-lfs", "damaged"),
        ("a.safetensors", b"\x10" + bytes(20), "damaged"),
        ("a.pth", b"PK", "pickle"),
        ("a.safetensors", safetensors.numpy.save({"w": np.float32([np.nan])}), "w holds NaN"),
        ("a.safetensors", safetensors.numpy.save({"w": np.int8([1])}), "w is I8"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_explained(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(TrainingError, match=f"cannot start from .*{name}: .*{cause}"):
        Pretrained(tmp_path / name)


def gradients(net):
    with autograd.record():
        loss = (net(X) ** 2).sum()
    loss.backward()
    named = net._collect_params_with_prefix().items()
    return {name: p.grad().asnumpy() for name, p in named if p.grad_req != "null"}


@pytest.mark.parametrize("layers", [("conv1", "bn1"), ("conv10", "bn10")])
def test_frozen_layers_stay_put_and_pass_the_right_gradient_on(layers):
    net = used(Small())
    gradients(net)  # a graph for training exists already
    names, before = freeze(net, "|".join(layers)), values(net)
    assert {name.split(".")[0] for name in names} == set(layers) and len(names) == 6
    found = gradients(net)
    assert not found.keys() & set(names)

    # The same sums, with the frozen BatchNorm written out.
    norm = getattr(net, layers[1])
    gamma, beta, mean, variance = (p.data().reshape(1, -1, 1, 1) for p in norm.params.values())
    net.hybridize(False)
    norm.forward = lambda x: (x - mean) / nd.sqrt(variance + 1e-5) * gamma + beta
    for name, expected in gradients(net).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=1e-2)
    del norm.forward

    gradients(used(net))
    gluon.Trainer(net.collect_params(), "sgd", {"wd": 0.1}).step(4)
    assert same(before, values(net)) == set(names)


def test_patterns():
    net = used(Small())
    assert freeze(net, net.fc.prefix) == ["fc.weight", "fc.bias"]  # Gluon's name
    assert freeze(net, ".*beta") == ["bn1.beta", "bn10.beta"]
    with pytest.raises(TrainingError, match=r"'layer1': it matches nothing.* conv1, bn1, conv10"):
        freeze(net, "conv1", "layer1")
    with pytest.raises(TrainingError, match="'layr1': it matches nothing"):
        freeze(net, "conv1|layr1")
    assert freeze(net, "bn(1|10).beta") == ["bn1.beta", "bn10.beta"]
    assert net.conv1.weight.grad_req == "write"
    with pytest.raises(TrainingError, match="not a regular expression"):
        freeze(net, "*.weight")


@pytest.mark.parametrize(
    "where",
    [
        {"labels": ["b", "a"]},
        {"pretrained_cfg": {"label_names": ["b", "a"]}},
        {"label_names": {"1": "a", "0": "b"}},
        {"label2id": {"a": 1, "b": 0}},
        {"pretrained_cfg": {"labels": ["b", "a"]}},
    ],
)
def test_a_timm_configs_class_names_are_found_wherever_timm_reads_them(where):
    assert configs.from_config({"architecture": "resnet18", **where}, {}).classes == ["b", "a"]


@pytest.mark.parametrize(
    "odd", [{"label_names": "a,b"}, {"input_size": [224, 224, 3]}, {"mean": [124, 116, 104]}]
)
def test_a_config_that_was_edited_wrongly_is_refused(odd):
    with pytest.raises(TrainingError, match=r"its (class names|input_size|mean)"):
        configs.from_config({"architecture": "resnet18", **odd}, {})


def test_offline_a_file_that_the_cache_knows_not_to_exist_is_absent(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("GLUONDIST_OFFLINE", "1")
    model, commit = tmp_path / "models--a--b", "0" * 40
    for folder in "refs", f"snapshots/{commit}", f".no_exist/{commit}":
        (model / folder).mkdir(parents=True)
    (model / "refs/main").write_text(commit)
    (model / ".no_exist" / commit / "preprocessor_config.json").touch()
    assert hub.fetch("hf-hub:a/b", "preprocessor_config.json") is None
    with pytest.raises(TrainingError, match="not in the cache"):
        hub.fetch("hf-hub:a/b", "config.json")


def test_the_recipe_asks_only_for_weights_that_timm_publishes():
    def source(model):
        return starting._recipes_source(vision.choose_recipe("finetune", model=model))

    assert source("resnet26") == "hf-hub:timm/resnet26.bt_in1k"
    assert source("resnet34") == "hf-hub:timm/resnet34.a1_in1k"
    with pytest.raises(TrainingError, match="no weights for resnet200"):
        source("resnet200")


@pytest.mark.parametrize("epochs", [2, None])
def test_a_run_too_short_to_learn_is_warned_of(capsys, epochs):
    data = SimpleNamespace(name="pets", fingerprint="", train=range(48))
    recipe = vision.choose_recipe("finetune", epochs=epochs, batch_size=32)
    vision.check_the_split(gluondist.join(), data, recipe)
    expected = "only 2 steps, and each epoch leaves out 16 of its 48 pictures"
    assert (expected in capsys.readouterr().err) == bool(epochs)
