"""The program that the guide to applications builds does what the guide says."""

from onbeat import Scheduler
from tests.manual.pages import run_page


def test_its_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = run_page("applications.md", monkeypatch)
    with guide.app as app, guide.site.admin:
        assert guide.handle.result("30s") == "acme exports 2029 for ada"
        assert guide.charge.enqueue(8).result("30s") == "charged invoice 8"
        reindexing = guide.reindex.enqueue()
        reindexing.result("30s")
        assert "the index was missing" in app.admin.run(reindexing.id).output
        assert [run.arguments for run in app.admin.runs(state="pending")] == ['{"invoice":7}']
    assert isinstance(guide.create_app(), Scheduler)
