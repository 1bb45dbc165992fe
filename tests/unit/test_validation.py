"""Validation drafts its answers in 16 bits, and must still give those of float32."""

import gluondist
import mxnet as mx
import numpy as np
import pytest
from gluondist import vision
from gluondist.data import load
from gluondist.vision import validation
from mxnet import autograd, gluon, nd

from support import bfloat16
from support.jobs import needs_avx512


@pytest.mark.parametrize(
    ("error", "most_again"), [(0, 3000), (0.02, 1000), (5, 3000), (np.nan, 3000)]
)
def test_close_calls_are_made_again(error, most_again):
    dice = np.random.RandomState(0)
    exact = 2 * dice.randn(2, 3000, 10).astype("float32")
    answers = validation._answers(exact + error * dice.randn(*exact.shape).astype("float32"))
    right, again = validation._answers(exact)["classes"], []
    assert np.array_equal(answers["classes"], right) == (error == 0)

    def score(indices):
        again.extend(indices)
        return exact[:, indices]

    validation._settle_close_calls(answers, np.arange(3000), score, 125)
    assert np.array_equal(answers["classes"], right) and len(again) <= most_again


def test_an_overflow_is_no_safe_lead():
    exact = 2 * np.random.RandomState(0).randn(2, 1000, 10).astype("float32")
    draft = 1.001 * exact
    draft[:, 0, exact[1, 0].argmin()] = np.inf
    with np.errstate(invalid="ignore"):
        answers = validation._answers(draft)
    validation._settle_close_calls(answers, np.arange(1000), lambda some: exact[:, some], 125)
    assert np.array_equal(answers["classes"], exact.argmax(axis=2).T)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=needs_avx512)])
def test_a_draft_changes_neither_the_answers_nor_the_training(monkeypatch, is_real):
    if not is_real:
        bfloat16.stand_in(monkeypatch.setattr)
    job, data, recipe = gluondist.join(), load("digits"), vision.RECIPES["quick"]
    sample = vision.sample_of(data, recipe)
    share = gluondist.ValidationSampler(len(data.validation), 25, 0, 1)

    def train(validates):
        mx.random.seed(0)
        net = vision.build_model(recipe.model, 10, sample, job.devices)
        trainer = gluondist.Trainer(net.collect_params(), recipe.make_optimizer(6))
        gluondist.Precision(net, trainer, sample[:32], "bfloat16")
        shard = gluondist.ShardSampler(len(data.train), 32, 0, 1)
        for pictures, labels in vision.batches(data, recipe, shard, range(3)):
            if validates:
                vision.evaluate(net, data, recipe, share, job.devices)
            with autograd.record():
                loss = vision.SmoothedCrossEntropy(0)(net(nd.array(pictures)), nd.array(labels))
            loss.backward()
            trainer.step(32)
        return net

    net, every = train(validates=True), np.arange(len(data.validation))
    *_, guesses = vision.evaluate(net, data, recipe, share, job.devices)
    scores = validation._scores(train(validates=False), data, recipe, job.devices, every)
    exact = validation._answers(scores)["guess"]
    assert np.array_equal(guesses["answer"], exact["answer"])
    assert 1e-5 < np.abs(guesses["probability"] - exact["probability"]).max() < 0.1


def test_nothing_is_drafted_that_will_not_be_settled(monkeypatch):
    bfloat16.stand_in(monkeypatch.setattr)
    job, x = gluondist.join(), nd.random.normal(shape=(8, 4))
    inner, outer = gluon.nn.Dense(3, in_units=4), gluon.nn.Sequential()
    inner.initialize()
    inner.hybridize()
    outer.add(inner)
    exact = outer(x).asnumpy()
    gluondist.Precision(inner, gluondist.Trainer(inner.collect_params(), "sgd"), x, "bfloat16")
    for net in inner, outer:
        with job.graph_router.drafting(net) as is_draft:
            assert is_draft != np.array_equal(net(x).asnumpy(), exact)
