"""How many telephone calls one API process holds with no late packet. All on loopback, with instant models.

    python -m benchmarks.phone [25 50 100]

Each caller sends PCMU all the time: a recorded question every 10 s, and a quiet line's hiss between. Each gets a spoken
answer of 4 s. The kernel stamps each packet's arrival, so the callers' own delays do not count.
"""

import argparse
import socket
import struct
import time
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import soxr

from gateway.media.pcm import to_pcm16
from tests.fakes import FAKES
from tests.media import human
from tests.media.samples import hiss
from tests.phone.caller import Caller, caller
from tests.phone.test_sip import mu_law
from tests.servers import free_port, serve

MEASURED_S = 10
# What a telephone's jitter buffer hides.
LATE_S = 0.06
_SO_TIMESTAMP = 29
CONFIG = f"""{FAKES.replace('task = "', 'max_jobs = 512, task = "')}
sip.listen = "127.0.0.1:{free_port()}"
sip.session.audio.input.transcription.prompt = "say:{"word " * 20}"
"""


def talk(phones: list[Caller], packets: list[bytes], seconds: float) -> list[np.ndarray]:
    """Returns when each call's packets arrived."""
    arrivals: list[list[float]] = [[] for _ in phones]
    started = time.monotonic()
    for tick in range(round(50 * seconds)):
        for number, phone in enumerate(phones):
            phone.packet(packets[(phone.sequence + 37 * number) % len(packets)])
            with suppress(BlockingIOError):
                while (tick + number) % 10 == 0:
                    whole, micro = struct.unpack("qq", phone.rtp.recvmsg(200, 64)[1][0][2])
                    arrivals[number].append(whole + micro / 1e6)
        time.sleep(max(0, started + (tick + 1) / 50 - time.monotonic()))
    return [np.array(each) for each in arrivals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", type=int, nargs="*", default=[25, 50, 100])
    question = next(samples for samples, _ in human.sentences("en") if len(samples) < 2.5 * 16_000)
    line = hiss(10, -66) + np.pad(question, (0, 160_000 - len(question)))
    audio = mu_law(to_pcm16(soxr.resample(line, 16_000, 24_000)))
    packets = [audio[start : start + 160] for start in range(0, 80_000, 160)]
    print("| Calls | Packets | Over 60 ms late | The latest | Replies | API's CPU, of one core |\n" + "|---" * 6 + "|")
    with serve(config=CONFIG) as server, ExitStack() as stack:
        phones, api = [], psutil.Process(server.process.pid)
        for count in parser.parse_args().counts:
            while len(phones) < count:
                phones.append(phone := stack.enter_context(caller(server)))
                phone.invite()
                phone.rtp.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
                phone.rtp.setblocking(False)
            talk(phones, packets, 6)
            replies = server.metric("gateway_turn_latency_seconds_count")
            talk(phones, packets, 1)
            api.cpu_percent()
            # A packet is as late as it is behind the steady clock that its call's most punctual packet shows.
            delays = [times - 0.02 * np.arange(len(times)) for times in talk(phones, packets, MEASURED_S)]
            late, cpu = np.concatenate([each - each.min() for each in delays]), api.cpu_percent()
            replies = server.metric("gateway_turn_latency_seconds_count") - replies
            figures = f"{len(late)} | {(late > LATE_S).sum()} | {1000 * late.max():.0f} ms | {replies:.0f} | {cpu:.0f}%"
            print(f"| {count} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
