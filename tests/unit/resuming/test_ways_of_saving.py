"""Where, and how often, a script saves."""

import contextlib

import gluondist
import mxnet as mx
import pytest
from gluondist import Checkpoints
from mxnet import autograd, gluon, nd

from support.resuming import make_net, train


@contextlib.contextmanager
def run_with_dropout(folder):
    mx.random.seed(1)
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Dropout(0.5), gluon.nn.Dense(1, in_units=8))
    net.initialize()
    trainer = gluondist.Trainer(net.collect_params(), "sgd")

    def step():
        with autograd.record():
            loss = (net(nd.ones((4, 8))) - 1) ** 2
        loss.backward()
        trainer.step(4)

    with contextlib.closing(Checkpoints(folder, net, trainer)) as checkpoints:
        yield checkpoints, step


@pytest.mark.parametrize("has_trainer", [False, True])
def test_a_second_folder_for_the_best_model_changes_no_mask(tmp_path, has_trainer):
    def weights(folder, end):
        with run_with_dropout(folder) as (last, step):
            best = Checkpoints(folder / "best", last.net, last.trainer if has_trainer else None)
            with contextlib.closing(best):
                for done in range(last.restore() + 1, end + 1):
                    step()
                    if done in (2, 6):
                        best.save(done)
                    if done % 4 == 0:
                        last.save(done)
            return last.net[1].weight.data().asnumpy().tolist()

    weights(tmp_path / "broken", 5)
    assert weights(tmp_path / "broken", 8) == weights(tmp_path / "unbroken", 8)


def test_a_rate_that_changes_between_two_saves_of_a_step_is_warned_of(tmp_path, capsys):
    with run_with_dropout(tmp_path) as (checkpoints, step):
        for done, factor in (1, 1), (2, 0.5):
            assert not capsys.readouterr().err
            step()
            checkpoints.save_if_due(done)
            checkpoints.trainer.set_learning_rate(checkpoints.trainer.learning_rate * factor)
            checkpoints.save(done)
    assert "between save_if_due(2) and save(2)" in capsys.readouterr().err


@pytest.mark.parametrize("compiles_again", [False, True])
def test_a_setting_that_a_compiled_graph_ignores_is_warned_of(tmp_path, capsys, compiles_again):
    def with_dropout():
        net = make_net()
        net.add(gluon.nn.Dropout(0.1))
        return net

    def each(step, net, trainer):
        net.steps = step  # no graph reads this
        if step == 2:
            net[-1]._rate = 0.5
            if compiles_again:
                net.hybridize()

    train(tmp_path, 5, each=each, make_net=with_dropout)
    assert capsys.readouterr().err.count("_rate has changed") == (not compiles_again)
