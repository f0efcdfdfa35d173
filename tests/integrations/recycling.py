"""What must hold for `flask_site` under any pre-forking server that recycles three workers."""

from collections import Counter

from onbeat import Admin
from tests.support.waiting import wait_for


def check_that_all_runs_once(master, noted, store_url, namespace, may_stop=lambda live: True):
    master.wait_for_log("joined", times=3)
    with master.client() as client, Admin(store_url, namespace=namespace) as admin:
        # A recycled worker may close a kept connection just as it is used again.
        client.headers["Connection"] = "close"
        servers = set()
        for number in range(12):
            servers.add(client.post(f"/remind/now-{number}").raise_for_status().text)
            client.post(f"/remind/never-{number}?delay=1h").raise_for_status()
            assert client.delete(f"/remind/never-{number}").text == "CANCELLED"
        wait_for(lambda: len(noted("remind")) >= 12 and len(noted("tick")) > 5, "the work")
        master.wait_for_log("joined", times=5)
        wait_for(lambda: may_stop(admin.nodes()), "the workers to settle")
        master.terminate()
        log = master.finished()
        nodes = admin.nodes(ended=True)
        assert admin.runs(state="lost") == admin.runs(state="running") == []
    assert sorted(key for key, _ in noted("remind")) == sorted(f"now-{n}" for n in range(12))
    assert set(Counter(due for due, _ in noted("tick")).values()) == {1}
    assert {node.state for node in nodes} == {"left"}
    assert len({node.pid for node in nodes}) == len(nodes) >= 5
    assert len(servers) > 1
    assert master.pid not in {node.pid for node in nodes} | {pid for _, pid in noted("tick")}
    assert not {"ERROR", "Traceback"} & set(log.replace(":", " ").replace("[", " ").split()), log
