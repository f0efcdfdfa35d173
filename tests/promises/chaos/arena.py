"""A real server, with real nodes and callers that each reach it through a proxy of their own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from random import Random

from sqlalchemy import select

from onbeat import Scheduler, StoreError
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions
from tests.processes.cluster import Cluster
from tests.processes.promising import EFFECTS
from tests.promises.clients import Clients
from tests.promises.evidence import Evidence, Process, Sighting
from tests.promises.workload import Workload
from tests.support.proxy import Proxy
from tests.support.servers import MariadbServer, PostgresServer, RedisServer, ZookeeperServer
from tests.tasks.shop import Shop

# Each is set to lose no acknowledged write.
SERVERS = {
    # Its shutdown waits for a client that has connected, and whose link has then gone silent.
    "postgresql": partial(PostgresServer, durable=True, settings={"authentication_timeout": 5}),
    "mysql": partial(MariadbServer, durable=True),
    "redis": partial(RedisServer, settings={"appendfsync": "always"}),
    "zookeeper": partial(ZookeeperServer, durable=True),
}
NAMESPACE = "chaos"


class Arena:
    def __init__(self, store, folder, seed, allowances, **node_options):
        self._store_name, self._folder, self._seed = store, folder, seed
        self._node_options = node_options
        self._draw = {"seed": seed, "share": 1, "transactions": store in ("postgresql", "mysql")}
        self.evidence = Evidence(Workload.draw(**self._draw), allowances)
        # Those that are still running, by name. The callers have a proxy too.
        self.nodes, self.proxies = {}, {}
        self._resources = ExitStack()

    def __enter__(self):
        with ExitStack() as resources:
            self._resources = resources
            self.server = resources.enter_context(SERVERS[self._store_name]())
            url = self.server.url
            self.cluster = resources.enter_context(closing(Cluster(url, NAMESPACE, self._folder)))
            self._store = resources.enter_context(closing(open_store(url, StoreOptions(NAMESPACE))))
            self._shop = Shop(url, NAMESPACE) if self._draw["transactions"] else None
            if self._shop:
                with self._shop.engine.begin() as connection:
                    # With no key, so that a repeated write shows.
                    connection.exec_driver_sql(f"CREATE TABLE {EFFECTS.name} (run varchar(40))")
            app = Scheduler(self._proxied("clients"), namespace=NAMESPACE, node_timeout=3)
            resources.enter_context(app.admin)
            self.clients = Clients(app, self.evidence, Random(self._seed), time.time)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()

    def start_node(self, release):
        name = f"node-{len(self.evidence.processes)}"
        self.evidence.processes[name] = Process(release)
        jobs = {"draw": self._draw, "release": release}
        self.nodes[name] = self.cluster.start(
            name, jobs, url=self._proxied(name), module="promising", **self._node_options
        )
        return name

    def end_node(self, name, *, kill):
        node = self.nodes.pop(name)
        if not kill:
            node.stop()
        node.kill()
        self.evidence.processes[name].ended = time.time()
        self.proxies.pop(name).close()

    def wait_until_joined(self):
        for node in self.nodes.values():
            node.wait_until_joined()

    def repeat(self, action, pause):
        """Call it again and again on a thread, until the function that is returned is called."""
        stopped, pool = threading.Event(), ThreadPoolExecutor(1)

        def loop():
            while not stopped.wait(pause):
                action()

        def stop():
            stopped.set()
            pool.shutdown()
            future.result()

        future = pool.submit(loop)
        self._resources.callback(stop)
        return stop

    def sight(self):
        with suppress(StoreError):
            self.evidence.sightings.append(Sighting.take(self._store, time.time()))

    def gather(self):
        evidence, before = self.evidence, None
        records = {}
        while page := self._store.runs(None, None, before, 1000):
            records |= {run.id: run for run in page}
            before = page[-1].due, page[-1].id
        evidence.history = list(records.values())
        if self._shop:
            with self._shop.engine.connect() as connection:
                evidence.effects = list(connection.scalars(select(EFFECTS)))
        evidence.ledger = self.cluster.ledger.everything()
        return evidence

    def logs_with_tracebacks(self):
        return [log for log in sorted(self._folder.glob("*.log")) if "Traceback" in log.read_text()]

    def _proxied(self, name):
        self.proxies[name] = self._resources.enter_context(Proxy(self.server.url))
        return self.proxies[name].url
