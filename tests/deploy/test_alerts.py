"""promtool's verdict on the alert rules: each fires in its own trouble, and none on a healthy fleet."""

import shutil

import yaml

from tests.deploy.programs import ALERTS, DEPLOY, output, program

MINUTES = 30


def level(value):
    return f"{value}+0x{MINUTES}"


def rising(per_minute):
    return f"0+{per_minute}x{MINUTES}"


def latencies(name, *, slow):
    """A hundred a minute, all under 50 ms or all over a minute."""
    counts = {"0.05": 0 if slow else 100, "3": 0 if slow else 100, "60": 0 if slow else 100, "120": 100, "+Inf": 100}
    return {f'gateway_{name}_seconds_bucket{{le="{edge}"}}': rising(count) for edge, count in counts.items()}


HISTOGRAMS = {
    "GatewayQueueSlow": "queue_wait",
    "GatewayFirstAudioSlow": "time_to_first_audio",
    "GatewayTokensSlow": "time_per_output_token",
    "GatewayRequestsSlow": "request_duration",
    "GatewayTurnsSlow": "turn_latency",
    "GatewayEventLoopLagging": "event_loop_lag",
}
# A series, with its healthy values and those that should raise the alert.
SERIES = {
    "GatewayDown": ("gateway_broker_connected", level(1), "1 stale"),
    "GatewayBrokerUnreachable": ("gateway_broker_connected", level(1), level(0)),
    "GatewayModelHasNoWorker": ("gateway_ready_workers", level(1), level(0)),
    "GatewayErrors": ('gateway_requests_total{outcome="error"}', rising(1), rising(3)),
    "GatewayRejections": ('gateway_requests_total{outcome="rejected"}', rising(1), rising(10)),
    "GatewayUnderruns": ("gateway_underruns_total", rising(1), rising(10)),
    "GatewayKeyUsageHigh": ("gateway_key_tokens_total", rising(100_000), rising(600_000)),
    "GatewayRetries": ("gateway_retries_total", "0+0x25 9+0x4", rising(1)),
    "GatewayKVCacheFull": ("gateway_worker_kv_used_bytes", level(80), level(95)),
    "GatewayGPUMemoryFull": ("gateway_worker_gpu_memory_used_bytes", level(90), level(99)),
}
HEALTHY = {
    'gateway_requests_total{outcome="ok"}': rising(100),
    "gateway_time_to_first_audio_seconds_count": rising(100),
    "gateway_worker_kv_total_bytes": level(100),
    "gateway_worker_gpu_memory_total_bytes": level(100),
    **{series: healthy for series, healthy, _ in SERIES.values()},
    **{series: values for name in HISTOGRAMS.values() for series, values in latencies(name, slow=False).items()},
}
TROUBLES = {
    **{alert: {series: troubled} for alert, (series, _, troubled) in SERIES.items()},
    **{alert: latencies(name, slow=True) for alert, name in HISTOGRAMS.items()},
}


def case(changes, *firing):
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in firing],
    }
    inputs = [{"series": series, "values": values} for series, values in (HEALTHY | changes).items()]
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_the_configuration_and_its_rules_are_valid(tmp_path):
    config = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus") / "prometheus.yml"
    config.write_text(config.read_text().replace("/run/secrets", str(tmp_path)))
    (tmp_path / "metrics_key").write_text("a-key")
    report = output(program("promtool"), "check", "config", config)
    assert f"{len(ALERTS)} rules found" in report


def test_each_alert_fires_in_its_own_trouble_and_no_other(tmp_path):
    cases = [case({}), *(case(TROUBLES[rule["alert"]], rule["alert"]) for rule in ALERTS)]
    suite = {"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": cases}
    (tmp_path / "suite.yml").write_text(yaml.safe_dump(suite))
    assert "SUCCESS" in output(program("promtool"), "test", "rules", tmp_path / "suite.yml")
