"""Each alert fires and stays quiet under `promtool test rules`."""

import json
import re
import subprocess

import yaml

from deploy.manifests import CHART, only, render

RULES = CHART / "alerts.yaml"
MODEL, TIER = {"model": "org/model"}, {"tier": "valkey://valkey"}
# These are four hours of samples, one a minute. The alerts are looked at when they end.
ZERO, ONE, RISING = "0x240", "1x240", "0+60x240"
BRIEFLY_ZERO, BRIEFLY_ONE = "1x238 0 0", "0x238 1 1"
ROSE_JUST_NOW, ROSE_LONG_AGO = "0x238 1 1", "0 1x239"


def one(metric, sick, *well):
    return [{metric: samples} for samples in (sick, *well)]


def writes(dropped, written, up=ONE):
    return {"tier_dropped_chunks_total": dropped, "tier_written_chunks_total": written, "tier_up": up}


# For each alert: the labels of its series, the samples on which it fires, and others on which none may.
CASES = {
    "Down": ({}, one("up", ZERO, ONE, BRIEFLY_ZERO)),
    "Stuck": ({}, one("statistics_age_seconds", RISING, "0.05x240", "0x239 30")),
    "ReloadFailed": ({}, one("reload_failed", ONE, ZERO, BRIEFLY_ONE)),
    "Unused": ({}, one("clients", ZERO, ONE, "1x200 0x39")),
    "EngineErrors": (MODEL, one("engine_errors_total", RISING, ROSE_LONG_AGO, "0x231 1x8")),
    "EnginesDiffer": (MODEL | {"field": "dtype"}, one("identity_mismatch", ONE, "_x170 1x70")),
    "AuditMismatch": (MODEL, one("audit_mismatches_total", ROSE_JUST_NOW, ZERO, ROSE_LONG_AGO)),
    "ModelStopped": (MODEL, one("model_stopped", "_x240 1", "1x230 stale")),
    "PoolRefusesChunks": ({}, one("refused_chunks_total", RISING, ZERO, "0x225 0+60x14")),
    "KeptPrefixMissing": ({}, one("kept_missing_chunks", "7x240", ZERO, "0x230 90-9x9")),
    "KeepRefused": ({}, one("refused_keeps_total", ROSE_JUST_NOW, ZERO, ROSE_LONG_AGO)),
    "TierDown": (TIER, one("tier_up", ZERO, ONE, BRIEFLY_ZERO)),
    "TierDropsWrites": (
        TIER,
        [
            writes(RISING, "0+10x240"),
            writes("0+10x240", RISING),
            writes(ZERO, ZERO),
            writes(RISING, ZERO, BRIEFLY_ZERO),
        ],
    ),
    "TierCorrupt": (TIER, one("tier_corrupt_chunks_total", ROSE_JUST_NOW, ZERO, ROSE_LONG_AGO)),
    "TierUnreadable": (TIER, one("tier_unreadable_chunks_total", RISING, ZERO, "0x210 0+60x29")),
    "ErasureFailed": (TIER, one("tier_failed_erasures_total", ROSE_JUST_NOW, ZERO, ROSE_LONG_AGO)),
}


def series(samples, labels):
    selector = ",".join(f'{name}="{value}"' for name, value in labels.items())
    names = {metric: metric if metric == "up" else f"kvsidecar_{metric}" for metric in samples}
    return [{"series": f"{names[metric]}{{{selector}}}", "values": text} for metric, text in samples.items()]


def firing(rule, labels, samples):
    shown = {"job": labels["job"]} if "by (job)" in rule["expr"] else labels
    summary = re.sub(r"{{ \$labels\.(\w+) }}", lambda match: shown[match[1]], rule["annotations"]["summary"])
    alert = {"exp_labels": shown | rule["labels"], "exp_annotations": {"summary": summary}}
    check = {"eval_time": "4h", "alertname": rule["alert"], "exp_alerts": [alert]}
    return {
        "name": f"{rule['alert']} fires",
        "input_series": series(samples, labels),
        "alert_rule_test": [check],
    }


def quiet(rule, labels, samples):
    check = {"eval_time": "4h", "expr": 'ALERTS{alertstate="firing"}', "exp_samples": []}
    name = f"{rule['alert']} is quiet on {samples} of {labels['job']}"
    return {"name": name, "input_series": series(samples, labels), "promql_expr_test": [check]}


def test_each_alert_fires_and_stays_quiet(tmp_path):
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [f"KVSidecar{name}" for name in CASES]

    tests = []
    for rule, (labels, (sick, *well)) in zip(group["rules"], CASES.values(), strict=True):
        labels = labels | {"job": "kvsidecar", "instance": "pod:9470"}
        tests += [firing(rule, labels, sick), quiet(rule, labels | {"job": "another"}, sick)]
        tests += [quiet(rule, labels, samples) for samples in well]
    suite = {"rule_files": [str(RULES)], "tests": [test | {"interval": "1m"} for test in tests]}
    (tmp_path / "tests").write_text(json.dumps(suite))
    result = subprocess.run(["promtool", "test", "rules", tmp_path / "tests"], capture_output=True, text=True)
    assert result.returncode == 0 and "SUCCESS" in result.stdout, result.stdout + result.stderr


def test_the_chart_has_the_same_rules_for_the_job_of_its_monitor_or_for_a_named_one():
    for job, values in [
        ("default/engine", {"podMonitor": {"enabled": True}}),
        ("mine", {"prometheusRule": {"job": "mine"}}),
    ]:
        values.setdefault("prometheusRule", {})["enabled"] = True
        expected = yaml.safe_load(RULES.read_text().replace('job="kvsidecar"', f'job="{job}"'))
        assert only(render(values), "PrometheusRule")["spec"] == expected
