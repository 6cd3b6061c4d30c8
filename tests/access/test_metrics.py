"""Who may see which metrics, and that several API processes do not repeat a worker's."""

from tests.access.keys import bearer, say
from tests.servers import METRICS_CREDENTIAL, wait_until


def test_usage_needs_the_metrics_key_and_an_api_key_sees_only_its_own(site):
    def named(headers):
        text = site.api.http.get("/metrics", headers=headers).raise_for_status().text
        assert "gateway_requests_total{" in text
        return {name for name in ("ann", "bob") if f'key="{name}"' in text}

    assert say(site.api, "ann").is_success and say(site.api, "bob").is_success
    assert named({}) == named({"authorization": "Bearer"}) == set()
    assert named(bearer("ann")) == {"ann"}
    assert named(METRICS_CREDENTIAL) == {"ann", "bob"}
    assert site.api.http.get("/metrics", headers=bearer("nobody")).status_code == 401


def test_a_sum_over_every_api_process_counts_a_worker_once(site):
    def reports():
        return sum(len(api.samples("gateway_worker_max_jobs", model="fake-chat")) for api in (site.api, site.other_api))

    wait_until(lambda: reports() == 1, 10)
