"""The alert rules under promtool. test_pods.py shows that their series exist."""

import json

import yaml

from tests.helm.chart import CHART, run

RULES = CHART / "files/alerts.yaml"
# An hour of samples, one a minute.
ZERO, ONE, RISING = "0x60", "1x60", "0+60x60"
HEALTHY = {
    "up{}": ONE,
    'ekiden_workers{role="decode"}': ONE,
    'ekiden_workers{role="prefill"}': ZERO,
    "ekiden_requests_total{}": RISING,
    'ekiden_errors_total{cause="invalid"}': RISING,
    'ekiden_errors_total{cause="overloaded"}': "0+1x60",
    'ekiden_ttft_seconds_bucket{le="1"}': RISING,
    'ekiden_ttft_seconds_bucket{le="30"}': RISING,
    'ekiden_ttft_seconds_bucket{le="+Inf"}': RISING,
    'ekiden_worker_local_prefills_total{reason="no_prefill_worker"}': RISING,
}
FAULTS = [
    (None, {}),
    ("EkidenCannotServe", {'ekiden_workers{role="decode"}': "1x29 0x30"}),
    ("EkidenCannotServe", {'ekiden_workers{role="decode"}': "1x29"}),
    ("EkidenPodDown", {"up{}": ZERO}),
    ("EkidenRequestsFail", {'ekiden_errors_total{cause="overloaded"}': "0+6x60"}),
    ("EkidenFirstTokensSlow", {'ekiden_ttft_seconds_bucket{le="1"}': ZERO}),
    ("EkidenCacheTooSmall", {"ekiden_worker_preemptions_total{}": RISING}),
    ("EkidenWorkersDoNotPair", {"ekiden_workers_refusing{}": ONE}),
    ("EkidenHandoffsFail", {"ekiden_worker_handoffs_failed_total{}": RISING}),
    ("EkidenPrefillMissing", {'ekiden_workers{role="prefill"}': "1x9 0x50"}),
    ("EkidenRequestKillsWorkers", {'ekiden_errors_total{cause="fatal"}': "0x54 1x5"}),
    ("EkidenBitsDiffer", {"ekiden_foreign_resumptions_total{}": "0x54 1x5"}),
]


def test_each_alert_fires_on_its_fault_and_on_no_other(program, tmp_path):
    def case(alert, changes):
        series = [
            {"series": name.replace("{", '{job="ekiden",'), "values": values}
            for name, values in (HEALTHY | changes).items()
        ]
        firing = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "1h",
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}

    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {alert for alert, _ in FAULTS if alert}
    assert "SUCCESS" in run(program("promtool"), "check", "rules", "--lint-fatal", RULES)
    (tmp_path / "cases").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case(*one) for one in FAULTS]}))
    assert "SUCCESS" in run(program("promtool"), "test", "rules", tmp_path / "cases")
