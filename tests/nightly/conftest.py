"""The nightly suite needs its data, and leaves a report."""

import pytest
from gluondist.data import DataError, load

from support.accuracy import DATA
from support.jobs import ROOT
from support.report import write_report

reports = []
not_run = []


@pytest.fixture(scope="session", autouse=True)
def data():
    try:
        load(DATA)
    except DataError as error:
        not_run.append(("everything", str(error)))
        pytest.exit(f"{error}\n`make nightly DATA=digits` runs on the built-in data.", returncode=1)


def pytest_report_header():
    return f"data: {DATA}"


def pytest_deselected(items):
    for item in items:
        reason = (
            "a long recipe: make nightly-full"
            if item.get_closest_marker("long")
            else "not selected"
        )
        not_run.append((item.nodeid, reason))


def pytest_runtest_logreport(report):
    reports.append(report)


def pytest_terminal_summary(terminalreporter):
    page = ROOT / "build" / "nightly" / "report.html"
    write_report(page, DATA, reports, not_run)
    terminalreporter.write_line(f"the report on {DATA} is {page}")
