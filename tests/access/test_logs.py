"""What the log holds, and what it never does."""

import json
import os
import pty
import re
import subprocess
import sys

from tests.access.keys import ask, bearer, say, secret_of, sha256
from tests.realtime.phone import dial
from tests.servers import ROOT, wait_until

SCRIPT = """
import asyncio, gc, logging
from gateway.telemetry.logs import fields, nothing_private, set_up_logging

async def fail(text):
    raise KeyError(text)

async def main(prompt):
    asyncio.create_task(fail(prompt))
    await asyncio.sleep(0)
    gc.collect()

set_up_logging()
logger = logging.getLogger("gateway")
logger.info("Using %s.", "rediss://me:hunter2@cache:6379?password=hunter2", extra=fields(status=200))
asyncio.run(main("my " + "diary"))
try:
    with nothing_private():
        raise ValueError("bad " + "weights")
except ValueError:
    logger.exception("Loading failed.")
"""


def lines(server, **wanted):
    *finished, _ = server.log().split("\n")
    return [line for line in map(json.loads, finished) if wanted.items() <= line.items()]


def on_a_terminal(**settings):
    reader, writer = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GATEWAY_")}
    subprocess.run([sys.executable, "-c", SCRIPT], stderr=writer, env=inherited | settings, cwd=ROOT, check=True)
    # A terminal hands its output over in pieces, so a mark shows where it ends.
    os.write(writer, b"\0")
    output = b""
    while not output.endswith(b"\0"):
        output += os.read(reader, 100_000)
    for descriptor in (reader, writer):
        os.close(descriptor)
    return output[:-1].decode()


def test_a_request_has_one_line_in_the_api_and_its_id_reaches_the_worker(site):
    id = say(site.api, "ann").headers["x-request-id"]
    (line,) = wait_until(lambda: lines(site.api, request_id=id))
    wanted = {"message": "POST /v1/audio/speech", "status": 200, "outcome": "ok", "key": "ann", "model": "fake-speech"}
    assert wanted.items() < line.items()
    assert wait_until(lambda: lines(site.worker, request_id=id, outcome="done"))
    assert not lines(site.api, message="GET /ready")


def test_no_key_or_prompt_is_logged_even_by_an_error_that_quotes_it(site):
    api, secret = site.api, secret_of(site.api, "ann")
    id = ask(api, "ann", "my diary", model="erring").headers["x-request-id"]
    say(api, "diary")
    say(api, "ann", "my diary", voice="diary", model="gpt-diary")
    for path in ("/v1/models/diary", "/v1/diary?key=sk-ann", "/v1/audio/voices/diary"):
        api.http.get(path, headers=bearer("ann"))
    with dial(api, key=secret, diary="diary") as phone:
        phone.ask("my diary")
        phone.refused("diary")
    wait_until(lambda: lines(api, request_id=phone.socket.response.headers["x-request-id"], outcome="ok"))

    trace = next(line["traceback"] for line in lines(site.worker, level="error") if id in line["message"])
    assert re.search(r"(?s)erring\.py.*KeyError.*ValueError", trace)
    log = api.log() + site.worker.log()
    assert not [private for private in ("diary", "sk-", secret, sha256("ann")[:16]) if private in log]


def test_a_terminal_gets_plain_text_without_passwords_or_requests():
    text = on_a_terminal()
    assert re.match(r"\d\d:\d\d:\d\d INFO Using rediss://\*\*\*@cache:6379\?password=\*\*\* status=200", text)
    assert "never retrieved" in text
    assert "ValueError: bad weights" in text
    assert "my diary" not in text


def test_the_format_can_be_set_and_debugging_shows_every_message():
    logged = list(map(json.loads, on_a_terminal(GATEWAY_LOG_FORMAT="json", GATEWAY_LOG_LEVEL="debug").splitlines()))
    assert logged[1]["traceback"].endswith("KeyError: 'my diary'")
