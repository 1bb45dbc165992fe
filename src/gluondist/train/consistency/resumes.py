"""Warns of ways of saving from which a script would not resume as one and the same run."""

import itertools
from collections.abc import Collection
from typing import Protocol
from weakref import WeakKeyDictionary

from mxnet import gluon

from ..errors import warn


class Part(Protocol):
    @property
    def parameters(self) -> Collection[gluon.Parameter]: ...

    def updates(self) -> int: ...

    def learning_rates(self) -> list[float]: ...


class Resumes:
    def __init__(self) -> None:
        self._steps_and_updates: WeakKeyDictionary[Part, tuple[int, int]] = WeakKeyDictionary()
        self._offers: WeakKeyDictionary[Part, tuple[int, list[float]]] = WeakKeyDictionary()
        self._has_warned_of_rates = False

    def add(self, part: Part, step: int) -> None:
        for earlier_stage in self._trained_since():
            del self._steps_and_updates[earlier_stage]
        self._steps_and_updates[part] = step, part.updates()

    def note_offer(self, part: Part, step: int) -> None:
        """At `save_if_due`, which may save and stop at any step."""
        self._offers[part] = step, part.learning_rates()

    def check_late_rate(self, part: Part, step: int, is_leader: bool) -> None:
        """At `save`. A resume may skip what was done since `save_if_due` for the same step."""
        offered, rates = self._offers.get(part, (None, []))
        is_late = offered == step and rates != part.learning_rates()
        if is_late and is_leader and not self._has_warned_of_rates:
            self._has_warned_of_rates = True
            warn(
                f"the learning rate changed between save_if_due({step}) and save({step}). A run "
                "that stops at the first resumes without that change. At such a step, call only "
                "save."
            )

    def check(self, is_leader: bool) -> None:
        """Parts of one model that resume from different folders may do so at different steps."""
        for (one, first), (other, second) in itertools.combinations(
            self._trained_since().items(), 2
        ):
            if first != second and set(one.parameters).isdisjoint(other.parameters):
                self._steps_and_updates.clear()
                if is_leader:
                    warn(
                        f"two networks that train together resumed at steps {first} and {second}. "
                        "Keep both in one checkpoint: Checkpoints(path, [net_a, net_b], "
                        "[trainer_a, trainer_b])."
                    )
                return

    def _trained_since(self) -> dict[Part, int]:
        """The parts that have trained since they resumed, and the step at which each did."""
        resumed = self._steps_and_updates.items()
        return {part: step for part, (step, updates) in resumed if part.updates() != updates}
