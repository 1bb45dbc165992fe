"""Training in 16 bits, in one process. bfloat16 is emulated where a CPU has only AVX-512."""

import copy

import gluondist
import mxnet as mx
import numpy as np
import pytest
from gluondist.train.amp import autotune, precision, routing
from gluondist.train.amp.graph_rewrite import in_16_bits
from gluondist.train.backend import private_api
from gluondist.train.backend.optimizer import LocalOptimizer
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from support.jobs import needs_avx512

X = np.random.RandomState(0).randn(8, 16, 6, 6).astype("float32")


class Both(nn.HybridBlock):
    def __init__(self, join):
        super().__init__()
        self.join, self.layer = join, nn.Conv2D(16, 1)

    def hybrid_forward(self, F, x):
        return self.join(F, x, self.layer(x))


class Twice(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2D(16, 1)

    def hybrid_forward(self, F, x):
        return self.layer(F.tanh(self.layer(x)))


# Each stands between two convolutions, where it would be handed 16 bits.
LAYERS = {
    **{kind: lambda k=kind: nn.Activation(k) for kind in ("relu", "tanh", "softrelu", "softsign")},
    **{kind.__name__: kind for kind in (nn.GELU, nn.ELU, nn.SELU, nn.Swish, Twice)},
    **{kind.__name__: kind for kind in (nn.BatchNorm, nn.LayerNorm, nn.InstanceNorm)},
    **{kind.__name__: kind for kind in (nn.MaxPool2D, nn.AvgPool2D, nn.GlobalAvgPool2D)},
    "frozen BatchNorm": lambda: nn.BatchNorm(use_global_stats=True),
    "SyncBatchNorm": gluondist.SyncBatchNorm,
    "pooling that rounds up": lambda: nn.MaxPool2D(3, 2, ceil_mode=True),
    "pooling with no kernel": lambda: nn.HybridLambda(
        lambda F, x: F.Pooling(x, global_pool=True, pool_type="avg")
    ),
    "pooling by sums": lambda: nn.HybridLambda(
        lambda F, x: F.Pooling(x, kernel=(2, 2), pool_type="sum")
    ),
    "depthwise": lambda: nn.Conv2D(16, 3, groups=16),
    "transposed": lambda: nn.Conv2DTranspose(8, 2),
    "dense on the last axis": lambda: nn.Dense(5, flatten=False),
    "sum": lambda: Both(lambda F, a, b: a + b),
    "product": lambda: Both(lambda F, a, b: a * b),
    "concatenation": lambda: Both(lambda F, a, b: F.concat(a, b)),
}


def network(*middle, **hybridize):
    mx.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 3, padding=1), *middle, nn.Conv2D(8, 1), nn.Dense(4))
    net.initialize(mx.init.Xavier())
    net.hybridize(**hybridize)
    net(nd.array(X))
    return net


def choose(net, name, sample=X):
    return gluondist.Precision(net, gluon.Trainer(net.collect_params(), "sgd"), sample, name)


def gradients(net, passes=1):
    net.collect_params().zero_grad()
    for _ in range(passes):
        with autograd.record():
            loss = (net(nd.array(X)) - 1) ** 2
        loss.backward()
    trained = [p for p in net.collect_params().values() if p.grad_req != "null"]
    assert all(p.data().dtype == p.grad().dtype == np.float32 for p in trained)
    return np.concatenate([p.grad().asnumpy().ravel() for p in trained])


def distance(found, right):
    return np.linalg.norm(found - right) / np.linalg.norm(right)


@needs_avx512
@pytest.mark.parametrize("layer", LAYERS)
def test_gradients_are_rounded_and_no_more(layer):
    net = network(LAYERS[layer]())
    right = gradients(net)
    assert choose(net, "bfloat16").name == "bfloat16"
    assert 1e-4 < distance(gradients(net), right) < 0.08


@needs_avx512
def test_gradients_that_accumulate():
    net = network(nn.Activation("tanh"))
    net.collect_params().setattr("grad_req", "add")
    right = gradients(net, passes=3)
    choose(net, "bfloat16")
    assert 1e-4 < distance(gradients(net, passes=3), right) < 0.02


@needs_avx512
@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("stem", [(3, 1, 0), (7, 2, 3), (1, 1, 0)])
def test_a_convolution_of_colours_gets_each_gradient(stem, static, grad_req):
    mx.random.seed(0)
    net, pictures = nn.HybridSequential(), nd.random.randn(8, 3, 12, 12)
    net.add(nn.Conv2D(32, *stem), nn.Conv2D(3, 1), nn.Conv2D(16, 3), nn.Dense(4))
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=static, static_shape=static)
    net(pictures)
    net.collect_params().setattr("grad_req", grad_req)
    pictures.attach_grad()

    def each_gradient():
        net.collect_params().zero_grad()
        for _ in range(3):
            with autograd.record():
                loss = (net(pictures) - 1) ** 2
            loss.backward()
        return [pictures.grad.asnumpy(), *(layer.weight.grad().asnumpy() for layer in net)]

    right = each_gradient()
    choose(net, "bfloat16", pictures)
    for found, expected in zip(each_gradient(), right, strict=True):
        assert 1e-4 < distance(found, expected) < 0.02


@needs_avx512
def test_only_training_changes(tmp_path):
    net = network(nn.BatchNorm(), static_alloc=True, static_shape=True)
    right = gradients(net)
    before = {name: p.data().asnumpy() for name, p in net.collect_params().items()}
    scores = net(nd.array(X)).asnumpy()
    choose(net, "bfloat16")
    for name, parameter in net.collect_params().items():
        assert np.array_equal(parameter.data().asnumpy(), before[name]), "the trial left a trace"
    assert np.array_equal(net(nd.array(X)).asnumpy(), scores)

    assert distance(gradients(net), right) > 1e-4
    assert not np.array_equal(
        net[1].running_mean.data().asnumpy(), before[net[1].running_mean.name]
    )
    net[0].weight.data()[:] = before[net[0].weight.name]  # as an optimizer in NumPy would
    net.export(str(tmp_path / "model"))
    assert "amp_cast" not in (tmp_path / "model-symbol.json").read_text()
    net.hybridize()
    assert np.array_equal(copy.deepcopy(net)(nd.array(X)).asnumpy(), net(nd.array(X)).asnumpy())
    assert 1e-4 < distance(gradients(net), right) < 0.02
    choose(net, "float32")
    assert distance(gradients(net), right) < 1e-5


@needs_avx512
def test_a_wrong_rewrite_is_refused(monkeypatch):
    monkeypatch.setattr("gluondist.train.amp.autotune.in_16_bits", lambda *a: in_16_bits(*a) * 2)
    with pytest.raises(gluondist.TrainingError, match="gradients are far from those in float32"):
        choose(network(), "bfloat16")


def test_one_small_wrong_gradient_is_not_lost_in_the_whole():
    right = {"weight": np.ones(10_000), "gamma": np.ones(4), "bias": np.full(4, 1e-7)}
    rounded = {name: 1.004 * values for name, values in right.items()}
    assert not autotune._fault({**right, "bias": np.ones(4)}, right, rounded)
    assert "of gamma" in autotune._fault({**right, "gamma": np.full(4, 0.25)}, right, rounded)


@needs_avx512
def test_prelu_stays_in_float32():
    net = network(nn.PReLU(mx.init.One()))
    assert choose(net, "auto").name == "float32"
    with pytest.raises(gluondist.TrainingError, match="PReLU's slope would get a wrong gradient"):
        choose(net, "bfloat16")


@needs_avx512
def test_the_pretrained_resnets_can_use_it():
    net = gluondist.ResNet("resnet18", classes=4)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    assert choose(net, "bfloat16", nd.random.randn(4, 3, 64, 64)).name == "bfloat16"


@needs_avx512
def test_a_network_that_is_not_hybridized_is_refused():
    with pytest.raises(gluondist.TrainingError, match=r"call net.hybridize\(\) first"):
        choose(network(active=False), "bfloat16")


@pytest.mark.parametrize(
    ("name", "reason"), [("float16", "it needs a GPU"), ("bf16", "unknown precision 'bf16'")]
)
def test_an_impossible_choice_is_refused(name, reason):
    with pytest.raises(gluondist.TrainingError, match=reason):
        choose(network(), name)


def test_the_slowest_worker_decides():
    assert precision.is_faster([(2, 1), (1, 1.5)])
    assert not precision.is_faster([(2, 1), (2, 3)])
    assert not precision.is_faster([(2, 1.95)])


def test_the_float16_graph_has_float32_weights_and_scores():
    net = network(nn.BatchNorm(), nn.Activation("relu"))
    graph = in_16_bits(*private_api.graph_and_inputs(net, nd.array(X)), "float16")
    given = dict.fromkeys(graph.list_arguments(), np.float32)
    inside = graph.get_internals()
    types = dict(zip(inside.list_outputs(), inside.infer_type(**given)[1], strict=True))
    assert types[f"{net[2].name}_fwd_output"] == np.float16
    assert graph.infer_type(**given)[1:] == ([np.float32], [np.float32] * 2)


def test_loss_scaling_cancels_out_and_skips_an_overflow(monkeypatch):
    # With no GPU to run a float16 graph, this leaves the network in float32.
    monkeypatch.setattr(precision.Precision, "_why_not", lambda *_, **__: "")
    monkeypatch.setattr(routing.GraphRouter, "route", lambda *_: None)

    def train(name, inputs):
        net = network()
        trainer = gluondist.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
        chosen = gluondist.Precision(net, trainer, X, name)
        for x in inputs:
            with autograd.record():
                loss = net(nd.array(x)) ** 2
            autograd.backward(chosen.scaled([loss]))
            trainer.step(len(X))
        return net[0].weight.data().asnumpy(), LocalOptimizer(trainer).loss_scaler

    weights, scaler = train("float16", [X, X * 1e18, X, X])
    assert distance(weights, train("float32", [X, X, X])[0]) < 1e-5
    assert scaler.loss_scale == 2**15
