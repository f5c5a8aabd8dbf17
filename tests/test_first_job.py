"""The manual's first job gives the replies that its page shows."""

import re

from bench.client import ROOT

PAGE = (ROOT / "docs/first-job.md").read_text()


def test_the_first_job_goes_as_the_page_says(agent, workspace):
    (orders,) = re.findall(r"```csv\n(.*?)```", PAGE, re.DOTALL)
    (workspace / "orders.csv").write_text(orders)
    calls = re.findall(r"^> (\w+)\((.*)\)\n((?:(?!> |```).*\n)*)", PAGE, re.MULTILINE)
    assert len(calls) == PAGE.count("\n> ")

    for tool, arguments, shown in calls:
        reply = agent.call(tool, **eval(f"dict({arguments})", {"true": True}))
        expected = ".+".join(map(re.escape, shown.strip().split("…")))
        assert re.fullmatch(expected, reply.text.strip()), (tool, arguments, reply)
        assert reply.is_error == ("Crashed" in shown)

    assert (workspace / "orders.csv").read_text() == orders
