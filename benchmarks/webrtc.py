"""How many WebRTC calls one API process holds, and how well speech survives lost packets. All on loopback.

    python -m benchmarks.webrtc calls [20 40 60]
    python -m benchmarks.webrtc loss

In `calls`, every caller sends hiss, which is decoded and judged for speech, while an instant model's reply plays
without end. The callers share the machine, so they send packets that were encoded beforehand, and decode none.
"""

import argparse
import asyncio
import itertools
import json
import time
from contextlib import AsyncExitStack
from difflib import SequenceMatcher
from fractions import Fraction
from typing import Any

import aiohttp
import av
import numpy as np
import psutil
from aiortc import MediaStreamTrack, RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

from benchmarks.turn_latency import QUESTIONS
from gateway.media.opus import CLOCK_RATE, PACKET_MS, OpusEncoder
from gateway.media.pcm import to_pcm16
from gateway.realtime.call import ticks
from tests.fakes import FAKES
from tests.realtime.phone import message, voice
from tests.realtime.rtc import dial_webrtc, on_loopback
from tests.realtime.test_starter import transcribed, words
from tests.servers import Server, serve

MEASURED_S = 10
# What a browser's jitter buffer hides without growing much.
LATE_S = 0.06


class Hiss(MediaStreamTrack):
    kind = "audio"

    def __init__(self, packets: list[bytes]) -> None:
        super().__init__()
        self._packets, self._ticks = enumerate(itertools.cycle(packets)), ticks(PACKET_MS)

    async def recv(self) -> av.Packet:
        await anext(self._ticks)
        number, data = next(self._packets)
        packet = av.Packet(data)
        packet.pts, packet.time_base = number * PACKET_MS * CLOCK_RATE // 1000, Fraction(1, CLOCK_RATE)
        return packet


async def dial(stack: AsyncExitStack, http: aiohttp.ClientSession, url: str, hiss: list[bytes]) -> list[float]:
    """Returns a list that gains each packet's time of arrival."""
    peer, arrivals = RTCPeerConnection(RTCConfiguration([], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE)), list[float]()
    stack.push_async_callback(peer.close)

    async def note(*_: Any, **__: Any) -> None:
        arrivals.append(time.monotonic())

    peer.addTransceiver(Hiss(hiss)).receiver._handle_rtp_packet = note  # type: ignore[method-assign]
    on_loopback(peer)
    channel, opened = peer.createDataChannel("oai-events"), asyncio.Event()
    channel.on("open", opened.set)
    await peer.setLocalDescription()
    async with http.post(f"{url}/v1/realtime/calls", data=peer.localDescription.sdp, raise_for_status=True) as reply:
        await peer.setRemoteDescription(RTCSessionDescription(await reply.text(), "answer"))
    await opened.wait()
    channel.send(json.dumps({"type": "response.create", "response": {"input": [message("[endless] One two three.")]}}))
    return arrivals


async def hold_calls(server: Server, counts: list[int]) -> None:
    encoder, rng, api = OpusEncoder(), np.random.default_rng(0), psutil.Process(server.process.pid)
    hiss = [encoder.encode(to_pcm16(rng.normal(0, 0.003, 480))) for _ in range(50)]
    print("| Calls | Packets received | Gaps over 60 ms | API's CPU, of one core | API's memory |\n" + "|---" * 5 + "|")
    async with AsyncExitStack() as stack, aiohttp.ClientSession() as http:
        calls: list[list[float]] = []
        for count in counts:
            calls += [await dial(stack, http, server.url, hiss) for _ in range(count - len(calls))]
            await asyncio.sleep(3)
            for arrivals in calls:
                arrivals.clear()
            api.cpu_percent()
            await asyncio.sleep(MEASURED_S)
            gaps = np.concatenate([np.diff(arrivals) for arrivals in calls])
            received = (len(gaps) + count) / (count * MEASURED_S * 1000 / PACKET_MS)
            cost = f"{api.cpu_percent():.0f}% | {api.memory_info().rss / 1e6:.0f} MB"
            print(f"| {count} | {received:.1%} | {(gaps > LATE_S).mean():.2%} | {cost} |", flush=True)


def wrong_words(said: str, heard: list[str]) -> int:
    changes = SequenceMatcher(None, words(said), heard, autojunk=False).get_opcodes()
    return sum(max(end - start, stop - first) for kind, start, end, first, stop in changes if kind != "equal")


def lose_packets(server: Server, loss: float) -> None:
    """Whisper judges what the server heard of each question, and what the caller heard of it being read back."""
    heard = {"transcription": {"language": "en"}, "turn_detection": {"create_response": False}}
    wrong_in = wrong_out = 0
    with dial_webrtc(server, {"audio": {"input": heard}}, loss=loss) as phone:
        for question in QUESTIONS:
            phone.socket.say(voice(question))
            wrong_in += wrong_words(question, words(phone.until("transcription.completed")[-1]["transcript"]))
            phone.socket.heard.clear()
            phone.send("response.create", response={"instructions": f"Say exactly the following: {question}"})
            phone.until("output_audio_buffer.stopped")
            time.sleep(0.8)
            wrong_out += wrong_words(question, transcribed(server, bytes(phone.socket.heard)))
    total = len(words(" ".join(QUESTIONS)))
    print(f"{loss:.0%} of packets lost: of {total} words, {wrong_in} wrong on the way in, {wrong_out} on the way out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["calls", "loss"])
    parser.add_argument("counts", type=int, nargs="*", default=[20, 40, 60])
    arguments = parser.parse_args()
    if arguments.what == "calls":
        with serve(config=FAKES.replace('task = "', 'max_jobs = 512, task = "')) as server:
            asyncio.run(hold_calls(server, arguments.counts))
        return
    with serve("--model=piper", "--model=whisper-base", "--model=smollm2") as server:
        for loss in (0, 0.05):
            lose_packets(server, loss)


if __name__ == "__main__":
    main()
