"""Clients that hang up, stop reading, crowd in or come by the hundred."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
from redis import Redis

from tests.api.calls import CHAT, RESPONSES, SPEECH, TRANSCRIPTIONS, pcm_of, pitches, refusal, send_raw, user
from tests.fakes import FAKES, pitch_hz
from tests.media import samples
from tests.servers import serve, wait_until

ENDLESS = "[slow] [endless]"
SPOKEN = {"modalities": ["text", "audio"], "audio": {"format": "mp3"}}
FORM = "multipart/form-data; boundary=edge"


def form(file, prompt):
    part = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return part % (b"prompt", prompt.encode()) + part % (b"file", file) + b"--edge--\r\n"


def greeting():
    return samples.recording(samples.speech("Hello there, my friend."))


@contextmanager
def counted(server, outcome, count=1):
    """Waits afterwards until `count` more requests have ended so."""
    before = server.metric("gateway_requests_total", outcome=outcome)
    yield
    wait_until(lambda: server.metric("gateway_requests_total", outcome=outcome) == before + count)


def wait_for_jobs(server, count, **labels):
    wait_until(lambda: server.metric("gateway_worker_jobs", **labels) == count)


def test_hanging_up_frees_the_slot_on_every_route_streamed_or_not(fake):
    wait_for_jobs(fake, 0)
    requests = [
        (SPEECH, {"input": ENDLESS}),
        (CHAT, {"messages": user(ENDLESS), "n": 2}),
        (CHAT, {"messages": user(ENDLESS), "stream": True}),
        (RESPONSES, {"input": ENDLESS}),
        (RESPONSES, {"input": ENDLESS, "stream": True}),
    ]
    with counted(fake, "cancelled", 7), ExitStack() as stack:
        for path, body in requests:
            stack.enter_context(send_raw(fake, path, body))
        stack.enter_context(send_raw(fake, TRANSCRIPTIONS, form(greeting(), f"say:{ENDLESS}"), content_type=FORM))
        wait_for_jobs(fake, 7)
        spoken = send_raw(fake, CHAT, {"messages": user("Hi there. [endless]"), "stream": True, **SPOKEN})
        assert stack.enter_context(spoken).recv(12) == b"HTTP/1.1 200"
    wait_for_jobs(fake, 0)


def test_hanging_up_during_an_upload_or_its_decoding_is_no_error(fake):
    hiss = samples.hiss(120)
    long = form(samples.recording(hiss), "")
    # Its last words never end, so it is under way however late the client hangs up.
    endless = form(samples.recording(np.concatenate([hiss, samples.speech("Hello.")])), f"say:{ENDLESS}")
    with counted(fake, "cancelled", 2):
        send_raw(fake, TRANSCRIPTIONS, long[:2_000_000], length=len(long), content_type=FORM).close()
        with send_raw(fake, TRANSCRIPTIONS, endless, content_type=FORM):
            time.sleep(0.1)
    assert fake.http.post(TRANSCRIPTIONS, content=long, headers={"content-type": FORM}).json()["text"] == ""


def test_a_full_queue_is_a_429_and_those_who_leave_it_make_room(strict):
    def depth():
        return strict.metric("gateway_queue_depth", model="one-slot", **{"class": "standard"})

    body = {"model": "one-slot", "input": ENDLESS, "response_format": "pcm"}
    with send_raw(strict, SPEECH, body) as holder:
        assert holder.recv(12) == b"HTTP/1.1 200"
        with counted(strict, "cancelled", 3), ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(send_raw(strict, SPEECH, body))
            wait_until(lambda: depth() == 3)
            reply = strict.http.post(SPEECH, json=body)
            assert refusal(reply, 429)["type"] == "rate_limit_error"
            assert reply.headers["retry-after"] == "1"
        wait_until(lambda: depth() == 0)
    assert pitches(pcm_of(strict, "mine alone", model="one-slot")) == [pitch_hz("mine"), pitch_hz("alone")]


def test_a_caller_who_follows_one_that_dropped_gets_nothing_of_theirs(strict):
    for _ in range(10):
        with send_raw(strict, SPEECH, {"model": "one-slot", "input": "[endless]", "response_format": "pcm"}) as first:
            first.recv(1)
        assert pitches(pcm_of(strict, "second", model="one-slot")) == [pitch_hz("second")]


def test_a_short_request_does_not_wait_for_a_long_one(fake):
    with send_raw(fake, SPEECH, {"input": "[endless]", "response_format": "pcm"}) as long:
        long.recv(1)
        assert pitches(pcm_of(fake, "short")) == [pitch_hz("short")]


def test_a_client_that_stops_reading_is_paused_and_then_cancelled(strict):
    def steps():
        return strict.metric("gateway_worker_batch_size_sum", model="fake-speech")

    before = steps()
    with send_raw(strict, SPEECH, {"input": "[endless]", "response_format": "pcm"}) as idle:
        with counted(strict, "stalled"):
            assert pitches(pcm_of(strict, "others")) == [pitch_hz("others")]
        wait_until(lambda: strict.metric("gateway_worker_jobs_ended_total", model="fake-speech", outcome="cancelled"))
        received = b"".join(iter(lambda: idle.recv(1 << 20), b""))
    assert not received.endswith(b"\r\n0\r\n\r\n")
    # The worker ran ahead of the socket by no more than its credit.
    assert steps() - before <= len(received) / 9600 + 70


def test_a_client_that_reads_slowly_is_not_taken_for_one_that_stopped(strict):
    def is_kept():
        before = strict.metric("gateway_requests_total", outcome="stalled")
        with send_raw(strict, SPEECH, {"input": "[endless]", "response_format": "pcm"}, receive_bytes=32_768) as player:
            for _ in range(40):
                if not player.recv(20_000):
                    return False
                time.sleep(0.1)
            return strict.metric("gateway_requests_total", outcome="stalled") == before

    # A busy machine may hold up this reader once, and then it has really stopped.
    assert is_kept() or is_kept()


def test_a_body_that_stops_coming_is_a_408(strict):
    with send_raw(strict, SPEECH, b"{", length=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_resources_level_off_over_500_mixed_requests_with_a_tenth_aborted(redis_server):
    redis = Redis.from_url(redis_server.url)
    upload = form(samples.recording(samples.speech("Hello.")), "")

    def one(seed):
        rng = random.Random(seed)
        aborted = seed % 10 == 0
        text = "One two. [endless]" if aborted else "One two. Three."
        path, body = rng.choice(
            [
                (SPEECH, {"input": text, "response_format": rng.choice(["pcm", "mp3", "opus"])}),
                (CHAT, {"messages": user(text), "stream": rng.random() < 0.5, "n": 2}),
                (RESPONSES, {"input": text, "stream": True, "store": False}),
                (TRANSCRIPTIONS, upload),
            ]
        )
        content_type = FORM if body is upload else "application/json"
        if aborted:
            with send_raw(server, path, body, content_type=content_type):
                time.sleep(rng.random() / 50)
            return
        sent = {"content": body} if body is upload else {"json": body}
        server.http.post(path, headers={"content-type": content_type}, **sent).raise_for_status()

    def usage_after(seeds):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(one, seeds))
        wait_for_jobs(server, 0)
        return api.memory_info().rss, api.num_fds(), redis.dbsize()

    with serve("--redis", redis_server.url, config=FAKES) as server, redis:
        api = psutil.Process(server.process.pid)
        memory, descriptors, keys = usage_after(range(150))
        later = usage_after(range(150, 500))
        assert "Traceback" not in server.log()
    assert later[0] - memory < 20_000_000
    assert later[1] - descriptors <= 10
    assert later[2] - keys <= 3
