"""The code in the page on stores."""

from onbeat.testing.store_contract import StoreContract
from tests.manual.pages import run_page


def test_the_url_names_a_file_and_the_example_inherits_the_contract(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_page("stores.md", monkeypatch)
    assert list(tmp_path.iterdir()) == []
    page.app.admin.migrate()
    assert (tmp_path / "jobs.db").exists()
    assert issubclass(page.TestMyStore, StoreContract)
