import socket

import pytest

from tests.support.proxy import HOST, Proxy


@pytest.fixture
def listener():
    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(10)
        yield listener


@pytest.fixture
def proxy(listener):
    with Proxy(f"test://{HOST}:{listener.getsockname()[1]}") as proxy:
        yield proxy


@pytest.fixture
def ends(listener, proxy):
    with connect(proxy) as client, listener.accept()[0] as server:
        server.settimeout(10)
        yield client, server


def connect(proxy):
    return socket.create_connection((HOST, proxy.port), timeout=10)


def assert_forwards(sender, receiver):
    sender.sendall(b"x")
    assert receiver.recv(1) == b"x"


def assert_open_and_silent(end):
    end.settimeout(0.2)
    with pytest.raises(TimeoutError):
        end.recv(1)
    end.settimeout(10)


@pytest.mark.slow
def test_silence_hides_bytes_and_closing_until_restored(proxy, ends):
    client, server = ends
    proxy.go_silent()
    client.sendall(b"request")
    assert_open_and_silent(server)
    server.sendall(b"reply")
    server.close()
    assert_open_and_silent(client)
    proxy.restore()
    assert client.recv(1) == b""


@pytest.mark.slow
def test_requests_arrive_while_replies_are_dropped(proxy, ends):
    client, server = ends
    proxy.drop_replies()
    assert_forwards(client, server)
    server.sendall(b"reply")
    assert_open_and_silent(client)


def test_a_connection_that_lost_nothing_survives(proxy, ends):
    client, server = ends
    proxy.go_silent()
    proxy.restore()
    assert_forwards(client, server)
    assert_forwards(server, client)


def test_a_cut_closes_old_and_new_connections_until_restored(listener, proxy, ends):
    proxy.cut()
    with connect(proxy) as newcomer:
        assert [end.recv(1) for end in (*ends, newcomer)] == [b"", b"", b""]
    proxy.restore()
    with connect(proxy) as client, listener.accept()[0] as server:
        assert_forwards(client, server)


def test_a_server_that_is_down_closes_the_connection():
    with socket.socket() as not_listening:
        not_listening.bind((HOST, 0))
        url = f"test://{HOST}:{not_listening.getsockname()[1]}"
        with Proxy(url) as proxy, connect(proxy) as client:
            assert client.recv(1) == b""


def test_the_url_leads_to_the_server(postgres):
    with Proxy(postgres.url) as proxy, postgres.connect(proxy.url) as connection:
        assert connection.info.port == proxy.port
        assert connection.execute("SELECT 1").fetchone() == (1,)
