"""A job's ports are closed to strangers."""

import json
import socket
from pathlib import Path

import pytest

from support.jobs import write_script

PLAIN = Path(__file__).parent / "programs" / "plain.py"


def test_loopback_only_and_closed_to_strangers(launch):
    job = launch("-n", 2, PLAIN, "forever").wait_for("running", 2)
    env = job.processes()[job.pid("worker 0")]
    sockets = {
        str(fd.readlink()) for pid in job.processes() for fd in Path(f"/proc/{pid}/fd").iterdir()
    }
    rows = [
        line.split()
        for f in ("tcp", "tcp6")
        for line in Path("/proc/net", f).read_text().splitlines()
    ]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    assert [address.partition(":")[0] for address in listening] == ["0100007F"] * 4
    assert not job.pids_running(env["GLUONDIST_JOB_SECRET"]), "the secret is on a command line"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        stranger.settimeout(10)
        stranger.connect("\0" + env["GLUONDIST_CHANNEL"])
        stranger.send(json.dumps({"secret": "a guess", "name": "worker 0"}).encode())
        assert stranger.recv(1) == b""


@pytest.mark.parametrize("has_secret", [True, False])
def test_a_server_unpickles_only_for_those_with_the_secret(launch, tmp_path, has_secret):
    script = write_script(
        tmp_path,
        f"""
        import os, pickle
        import mxnet as mx
        store = mx.kv.create("dist_sync")
        print(os.environ["GLUONDIST_JOB_SECRET"])
        if not {has_secret}:
            os.environ["GLUONDIST_JOB_SECRET"] = "a guess"

        class LeavesATrace:
            def __reduce__(self):
                return eval, ("open('unpickled', 'w') and __import__('mxnet').optimizer.SGD()",)

        store._send_command_to_servers(0, pickle.dumps(LeavesATrace(), 0).decode())
        """,
    )
    job = launch(script).ends_with(0 if has_secret else 1)
    assert (tmp_path / "unpickled").exists() == has_secret
    assert job.lines("worker 0") == ["[secret]"]
    assert has_secret or "lacks the job's secret" in job.output
