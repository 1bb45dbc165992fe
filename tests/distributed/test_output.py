"""What the launcher shows of its processes' output."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.jobs import LAUNCH, wait_until


def test_lines_stay_whole(launch):
    writer = r"""
import os, time
rank = os.environ["GLUONDIST_RANK"].encode()
for piece in (b"caf\xc3", b"\xa9 " + rank, b"\r", b"\nbad \xff\n10%\r20%\r", b"no newline"):
    os.write(1, piece)
    time.sleep(0.05)
"""
    job = launch("-n", 2, "-s", 0, "python", "-c", writer).succeeds()
    for rank in range(2):
        assert job.lines(f"worker {rank}") == [
            f"café {rank}",
            "bad \ufffd",
            "10%",
            "20%",
            "no newline",
        ]


def test_a_hundred_processes_lose_no_line(launch):
    job = launch("-n", 100, "-s", 0, "seq", 300).succeeds()
    assert all(job.lines(f"worker {r}") == [str(n) for n in range(1, 301)] for r in range(100))


def test_a_flood_that_nobody_reads_takes_no_memory_and_hides_no_failure(launch, tmp_path):
    command = "[ $GLUONDIST_RANK = 0 ] && exec cat /dev/zero; sleep 2; touch full; sleep 1; exit 3"
    job = launch("-n", 2, "-s", 0, command, stdout=subprocess.PIPE)
    assert wait_until((tmp_path / "full").exists)
    for pid in job.pids_running("python"):
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        assert int(peak[1]) < 100_000  # kB
    job.ends_with(3, 15)


def test_a_closed_pipe_ends_the_job(launch):
    job = launch("-s", 0, "yes", stdout=subprocess.PIPE)
    assert job.process.stdout.readline() == b"[worker 0] y\n"
    job.process.stdout.close()
    job.ends_with(141, 15)


def test_a_terminal_gets_a_progress_bar_in_place():
    ours, theirs = os.openpty()
    bar = r"printf 'one\rtwo\r'; sleep 0.3; printf 'done %s\n' ${GLUONDIST_COLUMNS:+wide}"
    subprocess.run(
        [sys.executable, LAUNCH, "-s", "0", bar], stdout=theirs, stderr=theirs, timeout=30
    )
    shown = os.read(ours, 4096)
    assert shown.endswith(b"[worker 0] one\r\x1b[K[worker 0] done wide\r\n")
