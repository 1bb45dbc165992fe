"""Reaches other hosts with the system's ssh and rsync."""

from __future__ import annotations

import shlex
from pathlib import Path

from ..cluster.description import Host

PACKAGE = Path(__file__).parents[1]
NOT_SYNCED = ("/.venv/", "/runs/", "__pycache__/")  # old results must not replace a host's own

# The agent's source goes along on standard input, so a host needs nothing but Python, and never
# runs another version than the launcher's. One line each: the login shell may be csh.
UNPACK_AGENT = (
    "import json, pathlib, sys, tempfile; "
    'sys.version_info < (3, 8) and sys.exit("needs Python 3.8 or later as python3"); '
    "files = json.loads(sys.stdin.buffer.readline()); "
    'root = tempfile.mkdtemp(prefix="gluondist-"); '
    "paths = [pathlib.Path(root, name) for name in files]; "
    "[path.parent.mkdir(parents=True, exist_ok=True) for path in paths]; "
    "[path.write_bytes(text.encode()) for path, text in zip(paths, files.values())]; "
    "sys.path.insert(0, root); "
    "from gluondist.launch import agent; agent.main(True, root)"
)
PICK_PYTHON = (
    'if [ -x "$1" ]; then python=$1; else python=python3; fi; exec "$python" -I -S -c "$2"'
)


def ssh_command(host: Host, config: Path | None) -> list[str]:
    """ssh up to the host's name. It never prompts, and checks host keys as configured."""
    command = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10"]
    command += ["-o", "RemoteCommand=none"]
    for flag, value in (("-F", config), ("-l", host.user), ("-p", host.ssh_port)):
        if value:
            command += [flag, str(value)]
    return command


def agent_command(host: Host, config: Path | None, python: str) -> list[str]:
    remote = shlex.join(["sh", "-c", PICK_PYTHON, "gluondist-agent", python, UNPACK_AGENT])
    return [*ssh_command(host, config), "--", host.name, remote]


def agent_source() -> dict[str, str]:
    files = {
        str(path.relative_to(PACKAGE.parent)): path.read_text(encoding="utf-8")
        for part in ("cluster", "launch", "node")
        for path in (PACKAGE / part).rglob("*.py")
    }
    return {"gluondist/__init__.py": "", **files}


def sync_command(host: Host, config: Path | None, folder: str) -> list[str]:
    """Copies the working folder's contents to the absolute `folder`. Deletes nothing there."""
    command = ["rsync", "--archive", "--protect-args", "--timeout=60"]
    command += [f"--exclude={pattern}" for pattern in NOT_SYNCED]
    if host.is_this_machine:
        return [*command, "./", f"{folder}/"]
    shell = shlex.join(ssh_command(host, config))
    return [*command, "--compress", f"--rsh={shell}", "./", f"{host.name}:{folder}/"]


def advice(error: str) -> str:
    """What to do about one of ssh's usual refusals."""
    if "Host key verification failed" in error:
        return " Log in once with ssh to check and accept its key."
    if "Permission denied" in error:
        return " Logins must work without a prompt: see ssh-copy-id and ssh-agent."
    return ""
