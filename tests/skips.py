"""With `--strict-skips`, as in CI, a test that is skipped fails, unless its reason is listed here."""

import pytest

# What no set-up script can give a machine that lacks it.
ALLOWED = {
    "there is no Docker daemon",
}


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help=__doc__)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return judged((yield), collector.config)


def judged(report, config):
    if report.skipped and config.getoption("--strict-skips"):
        expected_failure = vars(report).pop("wasxfail", None)
        reason = report.longrepr[2] if expected_failure is None else expected_failure
        if reason.removeprefix("Skipped: ") not in ALLOWED:
            report.outcome = "failed"
            report.longrepr = f"{reason}, which is not a reason that tests/skips.py allows"
    return report
