"""The alert rules and the dashboard, in Prometheus's own tool, and against the metrics that a node really has."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.admin import complete, ok
from tests.support.destinations import declare
from tests.support.grids import grid_of

FOLDER = Path(__file__).parents[2] / "deploy" / "monitoring"
RULES = {x["alert"]: x for x in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]}
QUERIES = [
    x["expr"] for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"] for x in panel["targets"]
]
# Each series while all is well, and in trouble; in promtool's notation, a minute a step.
SERIES = {
    'up{job="substrate"}': ("1x20", "0x20"),
    "substrate_probe_answered": ("1x20", "0x20"),
    "substrate_error_budget_left_seconds": ("19x20", "-41x20"),
    'substrate_requests_total{outcome="answered"}': ("0+1000x20", "0+1000x20"),
    'substrate_requests_total{outcome="missed"}': ("0+5x20", "0+20x20"),
    'substrate_requests_total{outcome="failed"}': ("3x20", "0+1x20"),
    "substrate_budgets_total": ("0+1000x20", "0+1000x20"),
    "substrate_overloads_total": ("0+20x20", "0+100x20"),
    'substrate_write_failures_total{file="traces"}': ("2x20", "2x20"),
    'substrate_write_failures_total{file="accounts"}': ("0x20", "0+60x20"),
    "substrate_grid_nats_up": ("1x20", "0x20"),
    "substrate_bridge_oldest_seconds": ("2x20", "0+60x20"),
    "substrate_bridge_backlog_bytes": ("10x20", "90x20"),
    "substrate_bridge_outbox_bytes": ("100x20", "100x20"),
    "substrate_bridge_full": ("0x20", "0x16 1 0x3"),
}


def promtool(command, document, tmp_path):
    (file := tmp_path / "file.yml").write_text(yaml.safe_dump(document))
    done = subprocess.run(["promtool", command, "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_fires_in_trouble_and_none_while_all_is_well(tmp_path):
    def case(index, firing):
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "19m"}
        query["exp_samples"] = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        series = [{"series": name, "values": values[index]} for name, values in SERIES.items()]
        return {"interval": "1m", "input_series": series, "promql_expr_test": [query]}

    promtool("test", {"rule_files": [str(FOLDER / "alerts.yml")], "tests": [case(0, ()), case(1, RULES)]}, tmp_path)


def test_the_dashboards_queries_are_promql(tmp_path):
    rules = [{"record": f"q{index}", "expr": re.sub(r"\$__\w+", "5m", x)} for index, x in enumerate(QUERIES)]
    promtool("check", {"groups": [{"name": "dashboard", "rules": rules}]}, tmp_path)


def test_a_node_has_every_metric_that_they_name(tiny):
    with grid_of(a=[f"m={tiny}"]) as grid:
        ok(declare(grid["a"], "r", "http://127.0.0.1:9", model="other"))  # which no result is ever made for
        grid.servers["a"].trace(complete(grid["a"], "m", budget_ms=0.5, max_tokens=200))
        grid.servers["a"].trace(complete(grid["a"], "m"))
        text = grid["a"].get("/metrics").text
    named = set(re.findall(r"\b(?:substrate|process)_\w+", " ".join([*QUERIES, *(x["expr"] for x in RULES.values())])))
    had = {*re.findall(r"^(?:# TYPE )?(\w+)", text, re.MULTILINE)}
    assert 'substrate_budgets_total{model="m",on_time="true"} 0' in text  # or the dashboard would have no line at 0%
    assert len(named) > 15 and not named - had
