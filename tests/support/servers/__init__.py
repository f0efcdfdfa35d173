"""Throwaway database servers on loopback, for tests and benchmarks.

To add one, subclass `Server`, name its package in scripts/system_packages.py and give it a fixture
in tests/conftest.py.
"""

from tests.support.servers.base import HOST, SCRIPTS, Server
from tests.support.servers.faketime import faketime_environment
from tests.support.servers.mariadb import MariadbServer, MysqlServer
from tests.support.servers.mysql import GivenMysql
from tests.support.servers.nginx import Nginx
from tests.support.servers.pgbouncer import PgBouncer
from tests.support.servers.postgres import PostgresServer
from tests.support.servers.postgres_standby import PostgresStandby
from tests.support.servers.redis import RedisServer
from tests.support.servers.redis_cluster import RedisCluster
from tests.support.servers.redis_sentinel import RedisSentinelGroup
from tests.support.servers.zookeeper import ZookeeperServer
from tests.support.servers.zookeeper_ensemble import ZookeeperEnsemble

__all__ = [
    "HOST",
    "SCRIPTS",
    "GivenMysql",
    "MariadbServer",
    "MysqlServer",
    "Nginx",
    "PgBouncer",
    "PostgresServer",
    "PostgresStandby",
    "RedisCluster",
    "RedisSentinelGroup",
    "RedisServer",
    "Server",
    "ZookeeperEnsemble",
    "ZookeeperServer",
    "faketime_environment",
]
