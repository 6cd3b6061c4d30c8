import asyncio
import json
from xml.etree import ElementTree

import numpy as np
import pytest

from gateway.cli import main
from gateway.cli.bench.listener import listen
from gateway.cli.bench.load import Load, most_streams
from gateway.cli.bench.probes import ProbeError
from gateway.media.encode import AudioEncoder
from gateway.media.pcm import to_pcm16

TONE = to_pcm16(0.3 * np.sin(np.arange(24_000) * 0.1))
SILENCE = bytes(len(TONE))


def arrivals(audio_format, timed_pcm):
    encoder = AudioEncoder(audio_format)
    chunks = [(when, encoder.push(pcm)) for when, pcm in timed_pcm]
    return [*chunks, (chunks[-1][0], encoder.finish())]


@pytest.mark.parametrize("audio_format", ["pcm", "wav", "mp3", "opus", "aac", "flac"])
def test_headers_and_leading_silence_are_not_audio_and_a_late_chunk_is_an_underrun(audio_format):
    heard = listen(arrivals(audio_format, [(9, b""), (10, SILENCE), (10.5, TONE), (15, TONE)]), audio_format)
    assert heard.first_audible == pytest.approx(11, abs=0.08)
    assert heard.audio_s == pytest.approx(3, abs=0.1)
    assert heard.underruns == 1


@pytest.mark.anyio
@pytest.mark.parametrize(("capacity", "limit", "found"), [(0, 64, 0), (5, 64, 5), (13, 64, 13), (50, 20, 20)])
async def test_the_search_finds_the_capacity(capacity, limit, found):
    playing = 0

    async def probe(number, sample):
        nonlocal playing
        playing += 1
        refused = playing > capacity
        await asyncio.sleep(0.01)
        playing -= 1
        if refused:
            raise ProbeError("Busy.")
        sample.audio.append((sample.started, TONE))

    assert (await most_streams(Load(probe, "pcm", "first audio", 30), 0, 1000, limit))[0] == found


def bench(server, folder, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(["bench", *arguments, "--url", f"{server.url}/v1", "--out", str(folder)])
    return ending.value.code


@pytest.mark.parametrize(
    ("arguments", "measure"),
    [
        (["speech", "--format", "mp3", "--clients", "1", "3"], "first audible audio, ms"),
        (["chat", "--rate", "50"], "first token, ms"),
    ],
)
def test_a_run_writes_a_table_json_and_a_plot(fake, tmp_path, capsys, arguments, measure):
    assert bench(fake, tmp_path, *arguments, "--requests", "6") == 0
    assert measure in capsys.readouterr().out
    for run in json.loads((tmp_path / f"{arguments[0]}.json").read_text())["runs"]:
        assert len(run["measures"][measure]) == 6
        assert 0 < run["percentiles"][measure]["p50"] <= run["percentiles"][measure]["p99"]
    assert measure in ElementTree.parse(tmp_path / f"{arguments[0]}.svg").getroot().itertext()


@pytest.mark.parametrize(("work", "measure"), [("transcription", "real-time factor"), ("realtime", "voice to voice")])
def test_work_that_needs_a_recording_has_the_server_speak_one(starter, tmp_path, capsys, work, measure):
    assert bench(starter, tmp_path, work, "--requests", "1", "--max-tokens", "8", "--text", "Who are you?") == 0
    assert measure in capsys.readouterr().out


def test_a_refusal_is_shown(fake, tmp_path):
    assert "model_not_found" in bench(fake, tmp_path, "chat", "--model", "absent")
