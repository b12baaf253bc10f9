"""The Helm chart, as Helm renders it, and its configurations in the programs that read them."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
import yaml

from substrate.server.config import read_config
from substrate.server.serve import DRAIN_S
from tests.support.servers import serving, until

CHART = Path(__file__).parents[2] / "deploy/helm/substrate"
HELM = Path(sys.executable).with_name("helm")
NATS = shutil.which("nats-server") or "/usr/sbin/nats-server"
EVERYTHING = {"autoscaling": {"enabled": True}, "podMonitor": {"enabled": True}}
PASSWORD = "12e3"  # NATS would take it for a number, if it could

pytestmark = pytest.mark.full  # Debian has no Helm


def helm(*arguments, **values):
    given = json.dumps({"image": "substrate:test"} | values)
    return subprocess.run([HELM, *arguments, CHART, "--values", "-"], input=given, capture_output=True, text=True)


def render(release="grid", **values):
    result = helm("template", release, **values)
    assert result.returncode == 0, result.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout) if each}


def pod(objects, name="grid"):
    return objects["StatefulSet", name]["spec"]["template"]


def container(objects, name="grid"):
    return pod(objects, name)["spec"]["containers"][0]


def started(objects, name, index):
    """A container's arguments and variables, as the kubelet fills them in."""
    given = {"metadata.name": f"{name}-{index}", "status.podIP": "10.0.0.7"}
    given |= {"NATS_PASSWORD": PASSWORD, "SUBSTRATE_ADMIN_KEY": "sk-test", "SUBSTRATE_GRID": "tls://elsewhere:4222"}
    variables = {}

    def filled(text):
        return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)

    for each in container(objects, name)["env"]:
        match each:
            case {"valueFrom": {"fieldRef": {"fieldPath": key}} | {"secretKeyRef": {"key": key}}}:
                variables[each["name"]] = given[key]
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.memory"}}}:
                variables[each["name"]] = container(objects, name)["resources"]["requests"]["memory"] + "B"
            case _:
                variables[each["name"]] = filled(each["value"])
    return [filled(argument) for argument in container(objects, name)["args"]], variables


def selected(objects, labels):
    sets = [name for kind, name in objects if kind == "StatefulSet"]
    return [name for name in sets if labels.items() <= pod(objects, name)["metadata"]["labels"].items()]


@pytest.fixture(scope="module")
def objects():
    return render()


@pytest.mark.parametrize("values", [{}, EVERYTHING, {"nats": {"enabled": False}, "networkPolicy": {"enabled": False}}])
def test_helm_finds_no_fault(values):
    result = helm("lint", "--strict", **values)
    assert result.returncode == 0, result.stdout


def test_each_node_has_its_own_name_address_and_disk_and_knows_every_nats_server(objects):
    arguments, variables = started(objects, "grid", 1)
    flags = dict(argument.split("=") for argument in arguments)
    assert (flags["--node"], flags["--advertise"]) == ("grid-1.default", "http://10.0.0.7:8000")
    (claim,) = objects["StatefulSet", "grid"]["spec"]["volumeClaimTemplates"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container(objects)["volumeMounts"]}
    assert Path(flags["--data-dir"]).is_relative_to(mounts[claim["metadata"]["name"]])
    nats = objects["StatefulSet", "grid-nats"]["spec"]
    hosts = [f"grid-nats-{index}.{nats['serviceName']}" for index in range(nats["replicas"])]
    assert variables["SUBSTRATE_GRID"].split(",") == [f"nats://substrate:{PASSWORD}@{host}:4222" for host in hosts]
    assert objects["Service", nats["serviceName"]]["spec"]["publishNotReadyAddresses"]
    assert PASSWORD not in " ".join(arguments)


def test_an_outside_nats_takes_the_place_of_the_charts_own():
    objects = render(nats={"enabled": False})
    assert not [name for _, name in objects if "nats" in name]
    variables = started(objects, "grid", 0)[1]
    assert (variables["SUBSTRATE_GRID"], "NATS_PASSWORD" in variables) == ("tls://elsewhere:4222", False)


def test_only_readiness_waits_for_models_and_a_stopping_node_has_time_to_drain(objects):
    node = container(objects)
    paths = [node[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "readiness", "liveness")]
    assert paths == ["/healthz", "/readyz", "/healthz"]
    pause_s = int(node["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod(objects)["spec"]["terminationGracePeriodSeconds"] > pause_s + 2 + DRAIN_S


@pytest.mark.parametrize(("name", "part"), [("grid", "grid-node"), ("grid-nats", "grid-nats")])
def test_pods_are_unprivileged_and_are_evicted_one_at_a_time(objects, name, part):
    assert pod(objects, name)["spec"]["securityContext"]["runAsNonRoot"]
    confined = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    assert container(objects, name)["securityContext"] == confined
    budget = objects["PodDisruptionBudget", part]["spec"]
    assert (budget["maxUnavailable"], selected(objects, budget["selector"]["matchLabels"])) == (1, [name])
    assert selected(objects, objects["Service", name]["spec"]["selector"]) == [name]


def test_nats_is_closed_to_callers_and_nodes_reach_each_other_though_no_caller_may():
    objects = render(networkPolicy={"callers": []})
    allowed = {
        (source, port["port"], target)
        for (kind, _), policy in objects.items()
        if kind == "NetworkPolicy"
        for target in selected(objects, policy["spec"]["podSelector"]["matchLabels"])
        for rule in policy["spec"]["ingress"]
        for port in rule["ports"]
        for peer in rule["from"]
        for source in selected(objects, peer["podSelector"]["matchLabels"])
    }
    among_nodes = {("grid", 8000, "grid"), ("grid", 8001, "grid")}
    assert allowed == among_nodes | {("grid", 4222, "grid-nats"), ("grid-nats", 6222, "grid-nats")}


def test_the_autoscaler_owns_the_count_and_reads_the_metric_that_the_manual_defines(objects):
    assert objects["StatefulSet", "grid"]["spec"]["replicas"] == 2
    scaled = render(replicas=3, **EVERYTHING)
    scaler = scaled["HorizontalPodAutoscaler", "grid"]["spec"]
    assert "replicas" not in scaled[scaler["scaleTargetRef"]["kind"], scaler["scaleTargetRef"]["name"]]["spec"]
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (3, 8)
    manual = (CHART.parents[2] / "docs/deploy.md").read_text()
    (rule,) = yaml.safe_load(re.search(r"```yaml\n(rules:.*?)```", manual, re.DOTALL)[1])["rules"]["custom"]
    assert rule["name"]["as"] == scaler["metrics"][0]["pods"]["metric"]["name"]
    assert selected(scaled, scaled["PodMonitor", "grid"]["spec"]["selector"]["matchLabels"]) == ["grid"]


def test_the_alerts_find_the_nodes_job_and_nats_collects_garbage_below_its_limit():
    objects = render(**EVERYTHING)
    job = pod(objects)["metadata"]["labels"][objects["PodMonitor", "grid"]["spec"]["jobLabel"]]
    assert f'up{{job="{job}"}}' in (CHART.parents[1] / "monitoring/alerts.yml").read_text()
    limit = container(objects, "grid-nats")["resources"]["limits"]["memory"]
    assert (started(objects, "grid-nats", 0)[1]["GOMEMLIMIT"], limit) == ("800MiB", "1Gi")


def test_the_server_reads_its_configuration_and_a_change_restarts_it(objects, tmp_path):
    models = {"llama-3.3": {"source": "acme/llama", "pinned": True, "idle": None}, "007": {"source": "a/b", "idle": 90}}
    changed = render(config={"threads": 4, "memory": 8_000_000_000, "image_hosts": ["cam"], "models": models})
    (path := tmp_path / "site.toml").write_text(changed["ConfigMap", "grid"]["data"]["site.toml"])
    options, listings, _ = read_config(path)
    assert (options.threads, options.memory, options.image_hosts) == (4, 8_000_000_000, ["cam"])
    assert (listings["llama-3.3"].source, listings["llama-3.3"].pinned, listings["007"].idle) == (
        "acme/llama",
        True,
        90,
    )
    assert pod(changed)["metadata"]["annotations"] != pod(objects)["metadata"]["annotations"]


@pytest.mark.parametrize("text", ["no", "1e3", "0123", 'a: "b" \\ #c\n---\n{{ .Release.Name }} é<'])
def test_what_a_user_gives_stays_text(text):
    texts, config = {text: text}, {"models": {text: {"source": text}}}
    values = {"storage": {"className": text}, "service": {"annotations": texts}, "nats": {"image": text}}
    objects = render("true", image=text, secret=text, nodeSelector=texts, config=config, **values)
    node = container(objects, "true")
    assert node["image"] == node["envFrom"][0]["secretRef"]["name"] == container(objects, "true-nats")["image"] == text
    assert objects["StatefulSet", "true"]["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] == text
    assert (
        pod(objects, "true")["spec"]["nodeSelector"] == objects["Service", "true"]["metadata"]["annotations"] == texts
    )
    assert pod(objects, "true")["metadata"]["labels"]["app.kubernetes.io/instance"] == "true"
    assert tomllib.loads(objects["ConfigMap", "true"]["data"]["site.toml"]) == config


@pytest.mark.parametrize(
    ("release", "values", "fault"),
    [
        ("grid", {"image": ""}, "build deploy/Dockerfile"),
        ("grid", {"replica": 3}, "replica"),
        ("grid", {"region": "a: $(NATS_PASSWORD)"}, "region"),
        ("grid", {"region": "eu.west"}, "region"),
        ("grid", {"config": {"data-dir": "/tmp"}}, "config.data-dir"),
        ("grid", {"replicas": 9, "autoscaling": {"enabled": True}}, "maxReplicas"),
        ("1.grid", {}, "start it with a letter"),
    ],
)
def test_a_mistake_is_named(release, values, fault):
    result = helm("template", release, **values)
    assert result.returncode
    assert fault in result.stderr


@pytest.fixture(scope="module")
def nats_pods(objects, tmp_path_factory):
    """The chart's three NATS servers, once their probes pass. For each, the ports that stand for its pod's."""
    tmp_path = tmp_path_factory.mktemp("nats")
    written = objects["ConfigMap", "grid-nats"]["data"]["nats.conf"]
    (tmp_path / "nats.conf").write_text(written)
    subprocess.run([NATS, "-t", "-c", tmp_path / "nats.conf"], env=started(objects, "grid-nats", 0)[1], check=True)

    with contextlib.ExitStack() as stack:  # each pod's ports become free ones on loopback
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(9)]
        free = iter([listener.getsockname()[1] for listener in listeners])
    pods = [{port: next(free) for port in ("4222", "6222", "8222")} for _ in range(3)]
    with contextlib.ExitStack() as stack:
        for index, ports in enumerate(pods):
            text = written.replace('"/data"', f'"{tmp_path}/{index}"').replace("http_port:", "http:")
            for port, instead in ports.items():
                text = text.replace("port:", "listen:").replace(f": {port}\n", f': "127.0.0.1:{instead}"\n')
            (path := tmp_path / f"{index}.conf").write_text(text)
            variables = started(objects, "grid-nats", index)[1]
            for other, its in enumerate(pods):
                host = f"grid-nats-{other}.grid-nats:6222"
                variables["ROUTES"] = variables["ROUTES"].replace(host, f"127.0.0.1:{its['6222']}")
            stack.callback(stack.enter_context(subprocess.Popen([NATS, "-c", path], env=variables)).kill)

        def ready(ports):
            path = container(objects, "grid-nats")["readinessProbe"]["httpGet"]["path"]
            with contextlib.suppress(httpx.ConnectError):
                return http.get(f"http://127.0.0.1:{ports['8222']}{path}").is_success

        http = stack.enter_context(httpx.Client())
        until(lambda: all(map(ready, pods)))
        yield pods


def test_three_nats_servers_form_a_cluster_that_asks_for_the_password(nats_pods):
    assert httpx.get(f"http://127.0.0.1:{nats_pods[0]['8222']}/jsz").json()["meta_cluster"]["leader"]
    for password, answer in {PASSWORD: b"PONG", "wrong": b"-ERR"}.items():
        with socket.create_connection(("127.0.0.1", nats_pods[0]["4222"])) as nats, nats.makefile("rb") as lines:
            lines.readline()
            login = json.dumps({"user": "substrate", "pass": password, "verbose": False})
            nats.sendall(f"CONNECT {login}\r\nPING\r\n".encode())
            assert lines.readline().startswith(answer)


def test_two_nodes_that_are_started_as_the_chart_says_form_a_grid_and_pass_their_probes(objects, nats_pods, tmp_path):
    (config := tmp_path / "site.toml").write_text(objects["ConfigMap", "grid"]["data"]["site.toml"])
    with contextlib.ExitStack() as stack:
        for index in range(2):
            arguments, variables = started(objects, "grid", index)
            for other, ports in enumerate(nats_pods):
                host = f"grid-nats-{other}.grid-nats:4222"
                variables["SUBSTRATE_GRID"] = variables["SUBSTRATE_GRID"].replace(host, f"127.0.0.1:{ports['4222']}")
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            here = {"--config": config, "--data-dir": tmp_path / str(index), "--host": "127.0.0.1", "--port": port}
            here |= {"--grpc-port": 0, "--advertise": f"http://127.0.0.1:{port}"}
            flags = [argument.split("=") for argument in arguments]
            words = [word for flag, value in flags for word in (flag, here.get(flag, value))]
            http = stack.enter_context(stack.enter_context(serving(*words, **variables)).http())
            for probe in ("startup", "readiness", "liveness"):
                assert httpx.get(http.base_url.join(container(objects)[f"{probe}Probe"]["httpGet"]["path"])).is_success
        until(lambda: "\nsubstrate_grid_nodes_healthy 2.0\n" in http.get("/metrics").text)
        nodes = {(node["name"], node["region"]) for node in http.get("/v1/admin/nodes").json()["data"]}
        assert nodes == {("grid-0.default", "default"), ("grid-1.default", "default")}
