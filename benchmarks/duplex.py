"""How much delay the API and the broker add to a duplex call, with an instant model. It needs Linux, and no GPU.

    python -m benchmarks.duplex [--frames 375]

A frame is timed from just before it is written to its socket until the kernel has its answer. Real callers are on other
machines, so these read their sockets by the clock and never wake in the middle of the server's work.
"""

import argparse
import base64
import gc
import socket
import struct
import time
from contextlib import ExitStack, closing

import msgspec
import numpy as np
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from gateway.broker.messages import FRAME_BYTES, FRAME_S, Audio
from gateway.runners.base import ModelSpec
from gateway.workers.ticker import JitterBuffer
from tests.realtime.echo import Echo, Slot
from tests.servers import serve

DELAY_CALLS = 64
FRAME = np.random.default_rng(0).integers(-3000, 3000, FRAME_BYTES // 2).astype("<i2").tobytes()
# A frame carries a mark, then when it was sent, when it reached the worker, and when the model answered it.
STAMPS = struct.Struct("4s3d")
MARK = b"time"
# For the last answers to come back.
_LAST_ROUNDS = 5
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("2q")


class Stamping(Echo):
    def _answer(self, slot: Slot, frame: bytes) -> list[Audio]:
        return [Audio(stamped(frame, 3))]


def stamped(frame: bytes, index: int) -> bytes:
    stamps = list(STAMPS.unpack_from(frame))
    stamps[index] = time.time()
    return STAMPS.pack(*stamps) + frame[STAMPS.size :] if stamps[0] == MARK else frame


def load(spec: ModelSpec) -> Stamping:
    """The instant model, in the worker. A frame's wait for its tick is told apart from its journey."""
    push = JitterBuffer.push
    JitterBuffer.push = lambda buffer, pcm: push(buffer, stamped(pcm, 2))  # type: ignore[method-assign, assignment]
    model = Stamping()
    model.info.max_jobs = DELAY_CALLS
    return model


class _Caller:
    def __init__(self, url: str) -> None:
        self.arrivals: list[tuple[float, bytes]] = []
        uri = parse_uri(f"{url.replace('http', 'ws', 1)}/v1/realtime?model=instant")
        self._socket = socket.create_connection((uri.host, uri.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._protocol = ClientProtocol(uri)
        self._protocol.send_request(self._protocol.connect())
        self._flush()

    def talk(self, *, timed: bool) -> None:
        audio = stamped(MARK + FRAME[len(MARK) :], 1) if timed else FRAME
        self._protocol.send_text(msgspec.json.encode({"type": "input_audio_buffer.append", "audio": audio}))
        self._flush()

    def listen(self) -> None:
        """Messages that are read together all get the time of the last, which can only overstate their delay."""
        try:
            data, notes, _, _ = self._socket.recvmsg(1 << 16, socket.CMSG_SPACE(_TIMESPEC.size), socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        seconds, nanoseconds = _TIMESPEC.unpack(notes[0][2]) if notes else (time.time(), 0)
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Frame) and event.opcode is Opcode.TEXT:
                self.arrivals.append((seconds + nanoseconds / 1e9, event.data))
        self._flush()

    def close(self) -> None:
        self._socket.close()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._socket.sendall(data)


def time_frames(url: str, frames: int) -> np.ndarray:
    """For each frame, in ms: its way in, its wait for the tick, and its way out."""
    with ExitStack() as stack:
        callers = [stack.enter_context(closing(_Caller(url))) for _ in range(DELAY_CALLS)]
        gc.freeze()
        start = time.monotonic() + 1
        # The callers take turns, evenly over each frame's time. One more joins in each round, as real calls do not all
        # begin on one tick, and only the rounds in which all are talking count.
        for turn in range((DELAY_CALLS + frames + _LAST_ROUNDS) * DELAY_CALLS):
            time.sleep(max(0, start + FRAME_S * turn / DELAY_CALLS - time.monotonic()))
            round_, number = divmod(turn, DELAY_CALLS)
            if round_ > number:
                callers[number].talk(timed=DELAY_CALLS <= round_ < DELAY_CALLS + frames)
            for offset in (0, DELAY_CALLS // 2):
                callers[(number + offset) % DELAY_CALLS].listen()
    times = []
    for arrived, text in (arrival for caller in callers for arrival in caller.arrivals):
        event = msgspec.json.decode(text)
        assert event["type"] != "error", event
        if event["type"] == "response.output_audio.delta":
            mark, *stamps = STAMPS.unpack_from(base64.b64decode(event["delta"]))
            times += [[*stamps, arrived]] if mark == MARK else []
    return 1000 * np.diff(times)


def time_journeys(frames: int) -> np.ndarray:
    with serve("--model", "instant", config='models.instant = { family = "benchmarks.duplex" }') as server:
        return time_frames(server.url, frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=375, help="of each call; 375 are 30 s")
    frames = parser.parse_args().frames
    way_in, wait, way_out = time_journeys(frames).T
    print("| ms | Median | p99 | Longest |\n|---|---|---|---|")
    for row, times_ms in {
        f"Added by API and broker, {DELAY_CALLS} calls": way_in + way_out,
        "of which on the way in": way_in,
        "Besides: a frame's wait for its tick": wait,
    }.items():
        print("|", row, *(f"| {each:.1f}" for each in np.percentile(times_ms, [50, 99, 100])), "|")
    print(f"\n{len(wait)} of {DELAY_CALLS * frames} frames came back.")


if __name__ == "__main__":
    main()
