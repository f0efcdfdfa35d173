"""The code in the guide to copies and backups does what the guide says."""

import json

from onbeat import Admin, Scheduler
from tests.manual.pages import blocks_of, run_page


def test_it_saves_and_copies_a_store_in_the_format_shown(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    app = Scheduler("sqlite:///jobs.db")
    with app.admin:
        handle = app.task(name="mail")(lambda: None).enqueue()

    run_page("data.md", monkeypatch)

    assert capsys.readouterr().out == "1 0\n"
    with Admin("sqlite:///new.db") as new:
        assert new.run(handle.id).state == "pending"
    written = [json.loads(line) for line in (tmp_path / "shop.jsonl").read_text().splitlines()]
    shown = [json.loads(line) for line in blocks_of("data.md", "json")[0].splitlines()]
    assert written[0].keys() == shown[0].keys()
    assert written[-1]["end"]["counts"] == shown[-1]["end"]["counts"]
