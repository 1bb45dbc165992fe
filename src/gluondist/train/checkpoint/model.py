"""What a checkpoint holds: the weights under agreed names, and every part that has state."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
from mxnet import gluon

from ...data.sharding import ShardSampler
from ..backend import arrays, private_api
from ..backend.hooks import Hooks
from ..backend.optimizer import LocalOptimizer, trainer_of
from ..consistency.agreed_names import AgreedNames
from ..consistency.names import BY_AGE, Named, Paths
from ..errors import TrainingError, warn
from ..freezing import LayerSettings
from ..job import Job
from ..sparse.parameter import TableParameter
from ..trainer import Trainer
from . import encoding, parts
from .archive import Source, Stored
from .attributes.blocks import BlockAttributes
from .attributes.lost_state import LostState
from .attributes.stale_graphs import StaleGraphs
from .encoding import Encoder
from .gradients import PendingGradients
from .optimizer_state import OptimizerState, State
from .parts import Part
from .samplers import GlobalBatches, SamplerPlace
from .worker_state import GlobalGenerators, Statistics

STATE_PREFIX = "state"  # the script's own parts are named state['key']


class Model:
    """Networks and their trainers. With several networks, each one's label leads its names.

    Attributes:
        parts: by their names in the file, in the order in which they are restored.
    """

    def __init__(self, job: Job, nets: Any, trainers: Any, state: Mapping[str, Any]) -> None:
        self._job, self.nets, self.trainers = job, _labelled(nets), _labelled(trainers)
        blocks, _ = private_api.live_blocks_and_parameters()
        paths = Paths()
        for label, net in self.nets.items():
            paths.add_network(net, f"{label}/" if len(self.nets) > 1 else "")
        for label, trainer in self.trainers.items():
            known = set(paths.named().values())
            others = [p for p in LocalOptimizer(trainer).parameters if p not in known]
            paths.add_parameters(others, blocks, f"trainer {label}/")  # as in a learnt loss
        self._names = AgreedNames(job, paths, blocks)
        named = self._names.named
        if any(name.endswith(BY_AGE) for name in named):
            raise TrainingError("two parameters have one name; give their layers other prefixes")
        if any(map(private_api.has_sparse_weight, named.values())):
            raise TrainingError("row_sparse weights cannot be saved; use gluondist.SparseEmbedding")
        self.parameters = [named[name] for name in sorted(named)]
        self._use_names(named)
        hooks = job.hooks if self.trainers else None
        self.scripts_parts = {
            f"{STATE_PREFIX}[{key!r}]": _as_part(key, state[key], hooks) for key in state
        }
        self.parts = {
            **self._make_library_parts(blocks),
            **dict(sorted(self.scripts_parts.items())),
        }
        if hooks:  # last, to look once all else is restored
            owners = [owner for followed in self._followed for owner in followed.owners()]
            trainers = self.trainers.values()
            self.parts["lost state"] = LostState(hooks, owners, trainers, self.parameters, blocks)
        layers = [block for net in self.nets.values() for block in private_api.descendants(net)]
        # Only the leader warns, and only if the network is being trained.
        self._stale_graphs = StaleGraphs(job.hooks, layers) if hooks and job.is_leader else None
        self._has_warned = False
        self.unclaimed: State = {}  # restored for parts that are made later, such as a Precision

    def _make_library_parts(self, blocks: list[gluon.Block]) -> dict[str, Part]:
        self._layers = LayerSettings(self.parameters, blocks)
        of_blocks = BlockAttributes(self.nets, save_themselves=self.scripts_parts.values())
        self._optimizers = {label: OptimizerState(t) for label, t in self.trainers.items()}
        self._followed = [optimizer.attributes for optimizer in self._optimizers.values()]
        self._followed += of_blocks.attributes.values()
        found: dict[str, Part] = {
            "global batches": GlobalBatches(self._job, self._job.hooks if self.trainers else None),
            "layer settings": self._layers,  # before the gradients, which freezing removes
            "block attributes": of_blocks,
            "statistics": Statistics(self.parameters, len(self._devices())),
            "generators": GlobalGenerators(),
        }
        for label, trainer in sorted(self.trainers.items()):
            trained = set(LocalOptimizer(trainer).parameters)
            found[f"optimizer {label}"] = self._optimizers[label]
            found[f"gradients {label}"] = PendingGradients(
                self._job,
                [p for p in self.parameters if p in trained and not isinstance(p, TableParameter)],
                layout=[
                    len(self._devices()),
                    self._optimizers[label].steps_alone,
                    self._job.is_async,
                ],
            )
            if isinstance(trainer, Trainer):
                found |= {f"{name} {label}": part for name, part in trainer.parts().items()}
        return found

    def _use_names(self, named: Named) -> None:
        self.named, self.name_of = named, {parameter: name for name, parameter in named.items()}
        self._tables = {
            name: parameter.ensure_table(name)
            for name, parameter in sorted(named.items())
            if isinstance(parameter, TableParameter)
        }

    def _devices(self) -> list[mx.Context]:
        for parameter in self.parameters:
            if private_api.has_values(parameter) or private_api.is_waiting_for_shape(parameter):
                return list(parameter.list_ctx())
        return self._job.devices

    def named_like(self, saved: State) -> Model:
        """This model, under the names that the checkpoint has for its parameters. Collective."""
        model, tables = copy.copy(self), saved.get("tables", {})
        names = [*saved["weights"], *tables]  # in the order of the layers, unless there are tables
        model._use_names(self._names.as_in_file(names, saved.get("dictionaries"), not tables))
        return model

    def updates(self) -> int:
        return sum(trainer.optimizer.num_update for trainer in self.trainers.values())

    def learning_rates(self) -> list[float]:
        """As the script has set them, apart from any schedule."""
        return [trainer.optimizer.lr for trainer in self.trainers.values()]

    def note_restore(self) -> None:
        """Settings are saved only if they change. Those of this moment are the script's own."""
        self._layers.note_restore()
        for attributes in self._followed:
            attributes.note_restore()

    def close(self) -> None:
        """Stop watching the script."""
        for part in (*self.parts.values(), self._stale_graphs):
            if isinstance(part, GlobalBatches | SamplerPlace | LostState | StaleGraphs):
                part.close()

    def fetch_shares(self) -> None:
        """Before `encode_parts`, which must be free to fail on one worker alone. Collective."""
        for _, optimizer in sorted(self._optimizers.items()):
            optimizer.fetch_share()

    def encode_parts(self) -> tuple[State, Encoder]:
        """Each part's state on this worker, encoded, and the encoder that has its arrays."""
        if not arrays.are_finite(list(self._weights().values())):
            raise TrainingError("the weights hold NaN or infinity; not saving them")
        self._warn_of_other_trainers()
        if self._stale_graphs:
            self._stale_graphs.check()
        encoder = Encoder(self.name_of, self._devices())
        states = {name: part.state_dict() for name, part in self.parts.items()}
        return {name: encoder.encode(state, name) for name, state in states.items()}, encoder

    def shared_state(self, encoder: Encoder) -> State:
        """What the worker that writes can tell by itself."""
        return {
            "weights": {name: encoder.array(values) for name, values in self._weights().items()},
            "dictionaries": self._names.dictionaries,
            "tables": {name: table.state_dict() for name, table in self._tables.items()},
            "layouts": {name: self._layout(name) for name in self.parts},
        }

    def restore(self, saved: State, source: Source) -> None:
        """Collective. Another model or optimizer is refused before anything is changed."""
        self._check_weights(saved["weights"], saved["tables"])
        self._check_parts(saved["workers"][0])
        for name, stored in saved["weights"].items():
            if private_api.is_waiting_for_shape(self.named[name]):
                private_api.finish_initializing(self.named[name], stored.shape)
            arrays.set_weights(self.named[name], source.fetch(stored))
        for name, table in self._tables.items():
            table.load_state_dict(saved["tables"][name], source.read, source.owner)
        for optimizer in self._optimizers.values():
            optimizer.make_room()

        decode = functools.partial(
            encoding.decode, fetch=source.fetch, named=self.named, devices=self._devices()
        )
        workers, first = saved["workers"], saved["workers"][0]
        for name, part in self.parts.items():
            if name in first:
                each = [worker[name] for worker in workers]
                has_same_layout = saved["layouts"].get(name) == self._layout(name)
                if len(each) == self._job.size and has_same_layout:
                    part.load_state_dict(parts.decode_own(self._job, each, decode))
                else:
                    part.load_state_dict(parts.decode_merged(name, part, each, decode))
        own = workers[self._job.rank] if len(workers) == self._job.size else first
        self.unclaimed.update({name: own[name] for name in own if name not in self.parts})

    def _warn_of_other_trainers(self) -> None:
        others = set(filter(None, map(trainer_of, self.parameters))) - set(self.trainers.values())
        if not self._has_warned and any(other.optimizer.num_update for other in others):
            self._has_warned = True
            if self._job.is_leader:
                warn(
                    "this Checkpoints was not given a trainer of its network, so a resume starts "
                    "that optimizer and its schedule from zero. Make it first, and pass it."
                )

    def _weights(self) -> State:
        named = self.named.items()
        return {name: arrays.weights(p)[0] for name, p in named if private_api.has_values(p)}

    def _layout(self, name: str) -> Any:
        return None if name in self.scripts_parts else getattr(self.parts[name], "layout", None)

    def _check_parts(self, saved: State) -> None:
        labels = [n.removeprefix("optimizer ") for n in saved if n.startswith("optimizer ")]
        if self.trainers and labels:
            if self.trainers.keys() != set(labels):
                raise TrainingError(f"it has the trainers {labels}, not {list(self.trainers)}")
            for label, optimizer in self._optimizers.items():
                optimizer.check(saved[f"optimizer {label}"])
        if missing := sorted(self.scripts_parts.keys() - saved.keys()):
            raise TrainingError(f"it was saved without {missing[0]}")
        if self.trainers and not labels and self._job.is_leader:
            warn("the checkpoint has no trainer, so the optimizer and its schedule start from zero")
        # A script with no trainer only reads the model, and loses nothing.
        for name in saved if self.trainers else ():
            if name.startswith(STATE_PREFIX) and name not in self.scripts_parts:
                raise TrainingError(f"it holds {name}, which this script does not ask for")

    def _check_weights(self, weights: dict[str, Stored], tables: State) -> None:
        for name in sorted(self.named.keys() | weights.keys()):
            ours = tuple(self.named[name].shape or ()) if name in self.named else None
            theirs = weights[name].shape if name in weights else None
            if theirs is None and not private_api.has_values(self.named[name]):
                continue  # a layer that has never been used
            if ours is None or theirs is None or not _fits(ours, theirs):
                raise TrainingError(
                    f"it holds a different model: {name} is {theirs or 'absent'} there "
                    f"and {ours or 'absent'} here"
                )
        there = {name: tuple(table["shape"]) for name, table in tables.items()}
        if there != (here := {name: table.shape for name, table in self._tables.items()}):
            raise TrainingError(f"it holds a different model: its tables are {there}, not {here}")


def _fits(shape: tuple[int, ...], saved: tuple[int, ...]) -> bool:
    """A size below 1, or no shape at all, is not known yet."""
    sizes_fit = all(size < 1 or size == other for size, other in zip(shape, saved, strict=False))
    return len(shape) in (0, len(saved)) and sizes_fit


def _as_part(key: str, thing: Any, hooks: Hooks | None) -> Part:
    if not isinstance(thing, Part):
        raise TrainingError(
            f"{STATE_PREFIX}[{key!r}] is of type {type(thing).__name__}, which has no state_dict() "
            "and load_state_dict(state). Give it those, or pass a network among the networks."
        )
    return SamplerPlace(thing, hooks) if isinstance(thing, ShardSampler) else thing


def _labelled(things: Any) -> dict[str, Any]:
    """One, none, a list or a dictionary of them."""
    if isinstance(things, Mapping):
        return {str(label): thing for label, thing in things.items()}
    if things is None:
        return {}
    listed = things if isinstance(things, Sequence) else [things]
    return {str(place): thing for place, thing in enumerate(listed)}
