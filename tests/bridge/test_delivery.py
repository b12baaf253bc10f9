"""Destinations that are down, slow or refusing, and servers that stop meanwhile."""

import contextlib
import resource
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.admin import complete, ok
from tests.support.destinations import (
    Mosquitto,
    declare,
    files_with,
    is_listening,
    remove_routes,
    route_when,
    subscribed,
)
from tests.support.grids import NATS, free_ports
from tests.support.servers import serving, until


def ask(http, **metadata):
    reply = complete(http, "chat", max_tokens=1, metadata=metadata).raise_for_status()
    return reply.headers["x-request-id"]


@pytest.mark.parametrize("count", [200, pytest.param(1000, marks=pytest.mark.full)])
def test_many_results_outlive_an_outage_and_two_restarts_and_none_stays(tiny, hook, tmp_path, count):
    def ask_for(orders):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda order: ask(http, order=order, note="Transient"), orders))

    arguments = f"chat={tiny}", "--data-dir", (folder := tmp_path / "data")
    with contextlib.closing(Mosquitto(tmp_path).start()) as broker:
        with serving(*arguments) as server, server.http() as http:
            ok(declare(http, "hook", hook.start().url))
            ok(declare(http, "line", broker.url, topic="line/{metadata.order}"))
            ask_for(range(count // 10))
            until(lambda: hook.taken and broker.taken)
            hook.close()
            broker.close()
            ask_for(range(count // 10, count // 2))
            server.stop()
        with serving(*arguments) as server, server.http() as http:  # which ends with kill -9
            ask_for(range(count // 2, count))
            for name in ("hook", "line"):
                row = route_when(http, name, lambda x: x["error"] and x["backlog"] + x["delivered"] == count)
                assert row["backlog"] >= 0.9 * count and "connect" in row["error"]
                assert f'substrate_bridge_backlog{{route="{name}"}} {row["backlog"]}' in http.get("/metrics").text
        assert files_with("Transient", folder)
        with serving(*arguments) as server, server.http() as http:
            hook.start()
            broker.start()
            for name in ("hook", "line"):
                row = route_when(http, name, lambda row: not (row["backlog"] or row["error"]))
                assert (row["delivered"], row["dropped"], row["oldest"]) == (count, 0, None)
            until(lambda: len(dict(broker.taken)) == count and not files_with("Transient", folder))
            assert "Transient" not in server.log.read_text()
    ids = {(each["data"]["metadata"]["order"], each["id"]) for each in hook.taken}
    assert sorted(order for order, _ in ids) == list(range(count)) and len({id for _, id in ids}) == count
    assert {(topic, each["id"]) for topic, each in broker.taken} == {(f"line/{order}", id) for order, id in ids}


def test_answers_go_on_while_a_webhook_hangs(http, hook):
    hook.answer = lambda _: (released.wait(), 200)[1]
    released = threading.Event()
    ok(declare(http, "slow", hook.start().url))
    ask(http)
    until(lambda: hook.tries)
    ids = [ask(http) for _ in range(20)]
    assert not hook.taken
    released.set()
    assert all(map(hook.result_of, ids))


def test_a_result_that_is_refused_holds_up_no_other_and_keeps_its_id(http, hook):
    hook.answer = lambda result: (307, {"Location": "/elsewhere"}) if result["data"]["metadata"] else 200
    ok(declare(http, "picky", hook.start().url))
    bad, good = ask(http, bad=True), ask(http)
    hook.result_of(good)
    row = route_when(http, "picky", lambda row: row["delivered"])
    assert (row["backlog"], row["error"]) == (1, "the webhook answered 307; redirects are not followed")
    hook.answer = lambda _: 200
    assert hook.result_of(bad) == hook.tries[0][2]
    assert route_when(http, "picky", lambda row: not row["error"])["failures"]
    assert {path for path, *_ in hook.tries} == {"/results"}


def test_refused_results_do_not_slow_the_route_to_one_at_a_time(http, hook):
    def answer(result):
        if result["data"]["metadata"]:
            return 400
        together.wait(60)
        return 200

    together, hook.answer = threading.Barrier(2), answer
    ok(declare(http, "picky", hook.url))
    *_, first, second = [ask(http, bad=True) for _ in range(17)] + [ask(http), ask(http)]
    route_when(http, "picky", lambda row: row["backlog"] == 19)
    hook.start()
    assert hook.result_of(first) and hook.result_of(second)


def test_connections_that_a_broker_refuses_leave_no_socket_behind(site, http, tmp_path):
    (tmp_path / "passwords").write_text("")
    with contextlib.closing(Mosquitto(tmp_path, f"password_file {tmp_path}/passwords").start()) as broker:
        ask(http)
        before = (process := psutil.Process(site.process.pid)).num_fds()
        for number in range(10):
            ok(declare(http, f"r{number}", broker.url.replace("//", "//me:wrong@"), topic="t"))
        ask(http)
        route_when(http, "r9", lambda row: row["failures"] >= 3)
        remove_routes(http)
        until(lambda: process.num_fds() < before + 5)


def test_a_full_outbox_keeps_what_it_has_and_says_what_it_drops(site, http, hook):
    ok(declare(http, "small", hook.url, outbox_bytes=2000))
    ok(declare(http, "roomy", hook.url))
    for _ in range(10):
        ask(http)
    row = route_when(http, "small", lambda row: row["backlog"] + row["dropped"] == 10 and row["full"])
    assert row["backlog"] and row["dropped"] and row["backlog_bytes"] <= 2000
    assert f'substrate_bridge_dropped_total{{route="small"}} {row["dropped"]}' in http.get("/metrics").text
    assert site.log.read_text().count("the route small is dropping results") == 1
    assert not route_when(http, "roomy", lambda row: row["backlog"] == 10)["full"]


def test_results_wait_for_a_full_disk_and_a_stop_before_it_has_room_reports_their_loss(tiny, hook):
    with serving(f"chat={tiny}") as server, server.http() as http:
        ok(declare(http, "r", hook.start().url))
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
        ask(http)
        assert route_when(http, "r", lambda row: row["backlog"])["dropped"] == 0
        server.stop()
        assert "the route r is dropping results: the server stops before" in server.log.read_text()


def test_a_broker_that_denies_a_topic_or_a_size_loses_nothing(http, tmp_path):
    (tmp_path / "acl").write_text("topic read #\ntopic write open/#\n")
    settings = f"acl_file {tmp_path}/acl", "max_packet_size 5000", "max_inflight_messages 2"
    with contextlib.closing(Mosquitto(tmp_path, *settings).start()) as broker:
        ok(declare(http, "line", broker.url, topic="shut/{metadata.station}"))
        for _ in range(12):
            ask(http, station="a/+/#")
        row = route_when(http, "line", lambda row: row["error"] and row["backlog"] == 12)
        assert (row["error"], row["delivered"]) == ("the broker refused a result: Not authorized", 0)
        ok(declare(http, "line", broker.url, topic="open/{metadata.station}"))
        ask(http, station="b", padding="x" * 5000)
        ask(http)
        assert route_when(http, "line", lambda row: row["delivered"] == 13)["backlog"] == 1
        until(lambda: len({result["id"] for _, result in broker.taken}) == 13)
        assert {topic for topic, _ in broker.taken} == {"open/a%2F%2B%2F%23", "open/_"}


@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_broker_gets_its_password_only_over_tls_that_is_trusted(tiny, tmp_path, is_trusted):
    certificate, key, passwords = (tmp_path / name for name in ("cert.pem", "key.pem", "passwords"))
    made = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=b -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*made.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    subprocess.run(["mosquitto_passwd", "-b", "-c", passwords, "me", "p/w"], check=True)
    (port,), trust = free_ports(1), {"SSL_CERT_FILE": str(certificate)} if is_trusted else {}
    settings = f"listener {port} 127.0.0.1", f"certfile {certificate}", f"keyfile {key}", f"password_file {passwords}"
    with (
        contextlib.closing(Mosquitto(tmp_path, *settings).start()) as broker,
        serving(f"chat={tiny}", **trust) as server,
        server.http() as http,
    ):
        ok(declare(http, "line", f"mqtts://me:wrong@127.0.0.1:{port}", topic="t"))
        ask(http)
        error = route_when(http, "line", lambda row: row["error"])["error"]
        assert ("Not authorized" if is_trusted else "its certificate is not trusted") in error
        if is_trusted:
            ok(declare(http, "line", f"mqtts://me:p%2Fw@127.0.0.1:{port}", topic="t"))
            until(lambda: broker.taken)


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_a_broker_that_refuses_an_empty_client_id_gets_the_results_of_two_routes(http, tmp_path, version):
    with contextlib.closing(Mosquitto(tmp_path, "allow_zero_length_clientid false").start()) as broker:
        for name in "ab":
            ok(declare(http, name, broker.url, topic=name, mqtt_version=version))
        ask(http)
        rows = [route_when(http, name, lambda row: row["delivered"] or row["error"]) for name in "ab"]
        assert [(row["delivered"], row["failures"]) for row in rows] == [(1, 0), (1, 0)]


def test_a_broker_of_the_older_protocol_is_named_as_such_and_then_served(http, tmp_path):
    own, port = free_ports(2)
    settings = f'server_name: n, listen: "127.0.0.1:{own}", mqtt {{listen: "127.0.0.1:{port}"}}'
    (config := tmp_path / "nats.conf").write_text(f'{settings}, jetstream {{store_dir: "{tmp_path}"}}')
    with contextlib.ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen([NATS, "-c", config], stderr=subprocess.DEVNULL)).kill)
        until(lambda: is_listening(port))
        stack.enter_context(subscribed(port, taken := [], "t"))
        ok(declare(http, "old", url := f"mqtt://127.0.0.1:{port}", topic="t"))
        id = ask(http)
        assert "mqtt_version" in route_when(http, "old", lambda row: row["error"])["error"]
        ok(declare(http, "old", url, topic="t", mqtt_version="3.1.1"))
        assert until(lambda: taken)[0][1]["data"]["request_id"] == id
