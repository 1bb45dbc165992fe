"""What the launcher knows of a cluster before it has spoken to any host."""

from __future__ import annotations

from dataclasses import dataclass


class ClusterError(Exception):
    """The job cannot be set up as described. The message is written for the user."""


@dataclass(frozen=True)
class Host:
    """One machine, or one replica on a platform."""

    name: str
    user: str | None = None
    ssh_port: int | None = None
    slots: int = 1  # how many workers it gets in each round of dealing
    max_slots: int | None = None
    # "both" trains with a server beside it. Platforms may say "worker", "server" or "scheduler".
    role: str = "both"

    @property
    def label(self) -> str:
        return self.name if self.ssh_port is None else f"{self.name}:{self.ssh_port}"

    @property
    def is_this_machine(self) -> bool:
        return self.name in ("localhost", "127.0.0.1") and not (self.user or self.ssh_port)
