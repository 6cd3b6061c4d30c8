"""What clients are told when a process goes and their work cannot be finished."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.api.calls import TRANSCRIPTIONS, refusal, user
from tests.fleet.fleet import CONFIG, Fleet, kill
from tests.media import samples
from tests.realtime.phone import dial, message
from tests.servers import wait_until


def test_work_that_outlasts_the_drain_gets_an_error_and_the_log_stays_clean():
    form = {"files": {"file": samples.recording(samples.speech("Hello there."))}, "data": {"prompt": "[endless]"}}
    with Fleet(CONFIG + "drain_s = 1") as fleet, ThreadPoolExecutor() as threads:
        fleet.heal(apis=1, workers=1)
        (api,), (worker,) = fleet.apis, fleet.workers
        assert worker.http.get("/ready").status_code == 200 and "Serving fake-speech" in worker.log()
        transcription = threads.submit(api.http.post, TRANSCRIPTIONS, **form)
        chat = api.client.chat.completions.create(model="fake-chat", messages=user("[endless]"), stream=True)
        wait_until(lambda: worker.metric("gateway_worker_jobs", model="fake-ears"))
        with dial(api) as phone:
            api.process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chat)
            assert phone.until("error")[-1]["error"]["code"] == "server_shutting_down"
        assert refusal(transcription.result(), 503)["code"] == "server_shutting_down"
        assert api.process.wait(20) == 0 and "Traceback" not in api.log()


def test_a_reply_whose_only_worker_is_killed_fails_and_says_why():
    with Fleet(CONFIG + "failover_s = 2") as fleet:
        fleet.heal(apis=1, workers=1)
        with dial(fleet.apis[0]) as phone:
            phone.add(message("[slow] [endless] Red. Green."))
            phone.send("response.create")
            phone.until("output_audio.delta")
            kill(fleet.workers[0])
            response = phone.until("response.done")[-1]["response"]
    assert response["status"] == "failed"
    assert "No worker came back" in response["status_details"]["error"]["message"]
