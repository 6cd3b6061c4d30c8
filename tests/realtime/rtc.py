"""A WebRTC client for tests. It listens on loopback alone, and has no ICE servers."""

import asyncio
import queue
import random
import threading
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
from aiortc import MediaStreamTrack, RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError

from gateway.realtime.call import ticks
from tests.realtime.phone import RATE, Phone

_FRAME_BYTES = 960


class _Microphone(MediaStreamTrack):
    kind = "audio"

    def __init__(self):
        super().__init__()
        self.unsent = bytearray()
        self._ticks, self._samples = ticks(20), 0

    async def recv(self):
        await anext(self._ticks)
        pcm = bytes(self.unsent[:_FRAME_BYTES]).ljust(_FRAME_BYTES, b"\0")
        del self.unsent[:_FRAME_BYTES]
        frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
        frame.sample_rate, frame.pts, frame.time_base = RATE, self._samples, Fraction(1, RATE)
        self._samples += frame.samples
        return frame


def on_loopback(peer):
    connection = peer.getTransceivers()[0].sender.transport.transport._connection
    gather = connection.get_component_candidates
    connection.get_component_candidates = lambda component, addresses: gather(component, ["127.0.0.1"])
    return connection


class RtcClient:
    """Has the `send` and `recv` of a socket, so that a `Phone` can use its data channel."""

    def __init__(self, *, channel=True, loss=0.0):
        self.heard = bytearray()
        self.loss = loss
        """The share of audio packets that is lost, in each direction."""
        self._events = queue.SimpleQueue()
        self._opened = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.offer = self._run(self._make_offer(channel))

    @property
    def state(self):
        return self._peer.connectionState

    def accept(self, answer):
        self._run(self._peer.setRemoteDescription(RTCSessionDescription(answer, "answer")))

    def say(self, pcm):
        self._loop.call_soon_threadsafe(self._microphone.unsent.extend, pcm)

    def send(self, message):
        assert self._opened.wait(30)
        self._loop.call_soon_threadsafe(self._channel.send, message)

    def recv(self, timeout):
        return self._events.get(timeout=timeout)

    def vanish(self):
        """As when a phone loses its network: nothing more is sent, not even a goodbye."""
        for protocol in self._ice._protocols:
            protocol.transport.sendto = lambda *_: None

    def close(self):
        if self._thread.is_alive():
            self._run(self._peer.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.run_until_complete(_cancel_tasks())
            self._loop.close()

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    async def _make_offer(self, has_channel):
        self._peer = RTCPeerConnection(RTCConfiguration([], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self._microphone = _Microphone()
        transport = self._peer.addTrack(self._microphone).transport
        self._ice, send, rng = on_loopback(self._peer), transport._send_rtp, random.Random(0)
        transport._send_rtp = lambda packet: asyncio.sleep(0) if rng.random() < self.loss else send(packet)
        receiver = self._peer.getReceivers()[0]
        take = receiver._handle_rtp_packet
        receiver._handle_rtp_packet = lambda *a, **k: asyncio.sleep(0) if rng.random() < self.loss else take(*a, **k)
        self._peer.on("track", self._listen)
        if has_channel:
            self._channel = self._peer.createDataChannel("oai-events")
            self._channel.on("open", self._opened.set)
            self._channel.on("message", self._events.put)
        await self._peer.setLocalDescription()
        return self._peer.localDescription.sdp

    async def _listen(self, track):
        resampler = av.AudioResampler("s16", "mono", RATE)
        try:
            while True:
                for frame in resampler.resample(await track.recv()):
                    self.heard += frame.to_ndarray().tobytes()
        except MediaStreamError:
            return


async def _cancel_tasks():
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def rtc_client(**options):
    client = RtcClient(**options)
    try:
        yield client
    finally:
        client.close()


@contextmanager
def dial_webrtc(server, session=None, *, key="unused", **options):
    """A call made through the SDK. `phone.socket` is the `RtcClient`."""
    with rtc_client(**options) as client:
        settings = {"type": "realtime", **(session or {})}
        reply = server.client_with(key).realtime.calls.create(sdp=client.offer, session=settings)
        client.accept(reply.text)
        phone = Phone(client)
        phone.call_id, phone.answer = reply.response.headers["location"].rpartition("/")[2], reply.text
        phone.first = phone.receive() if options.get("channel", True) else None
        yield phone
