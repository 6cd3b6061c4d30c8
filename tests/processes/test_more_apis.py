"""`serve --api-processes`."""

import signal
from contextlib import ExitStack

import httpx

from tests.access.keys import table
from tests.fakes import FAKES
from tests.processes.test_reload import reload
from tests.realtime.phone import dial
from tests.realtime.referee import words_of
from tests.realtime.rtc import dial_webrtc
from tests.servers import serve, wait_until


def test_calls_spread_over_the_processes_which_reload_report_and_drain_together():
    with serve("--api-processes=2", config=FAKES + table("ann") + table("bob")) as server, ExitStack() as stack:
        wait_until(lambda: server.log().count("Listening on") == 2, 120)
        # With the first process frozen, the second takes the connection.
        server.process.send_signal(signal.SIGSTOP)
        second = stack.enter_context(dial_webrtc(server, key="sk-ann"))
        revoked = stack.enter_context(dial(server, key="sk-bob"))
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: server.metric("gateway_live_calls", process="1") == 2)
        assert words_of(second.ask("Hello.")) == "Hello." and server.samples("gateway_live_calls", process="0")
        assert "gateway_key_" not in "".join(
            line for line in server.http.get("/metrics").text.splitlines() if line[0] != "#"
        )

        assert reload(server, FAKES + table("ann"))
        assert revoked.until("error")[-1]["error"]["code"] == "invalid_api_key"
        assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401

        server.process.send_signal(signal.SIGTERM)
        assert words_of(second.ask("Still here.")) == "Still here."
        stack.close()
        assert server.process.wait(30) == 0 and "Traceback" not in server.log()
