"""How the server behaves when there is a lot to do.

    python -m benchmarks.capacity [streams] [overload] [scaling]

streams   Gaps in many real-time pcm streams through one API process, from a model that takes no time.
overload  Piper asked for five times the speech that it can make.
scaling   Time and memory at ten times the usual text, recording, video and number of streams, on the starter models.
"""

import argparse
import base64
import resource
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
import uvloop

from benchmarks.harness import FIRST_AUDIO, SENTENCE, load_on, measure, run
from benchmarks.instant import STREAM_S
from gateway.cli.bench import report
from gateway.media.encode import encode_whole
from tests.media.samples import quadrants, video
from tests.servers import Server, serve

_OVERLOAD_S = 20


def streams() -> None:
    async def play(url: str) -> None:
        async with load_on(url, "speech", "paced", text="Go.") as load:
            for count in (500, *[750] * 5, 1000):
                result = await load.listeners(count, STREAM_S / 2)
                print(f"{count:5} streams: {result.underruns} gaps, {sum(result.errors.values())} failed", flush=True)

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with serve("--model", "paced", config='models.paced.family = "benchmarks.instant"') as server:
        uvloop.run(play(server.url))


def overload() -> None:
    text = f"{SENTENCE} {SENTENCE}"
    with serve("--model", "piper", config="queue.max_waiting = 16") as server:
        capacity = measure(server.url, "speech", "piper", 2, 10, text=text).per_second["requests"]
        rate = round(5 * capacity, 1)
        result = run(server.url, "speech", "piper", lambda load: load.at_rate(rate, int(rate * _OVERLOAD_S)), text=text)
    print(f"Capacity: {capacity:.2f} requests a second.\n{report.table(result)}")
    print(f"{len(result.measures[FIRST_AUDIO])} were admitted.")


def scaling() -> None:
    with serve() as server:
        client = server.client

        def speak(sentences: int) -> bytes:
            text = " ".join([SENTENCE] * sentences)
            return client.audio.speech.create(model="piper", voice="alloy", input=text, response_format="pcm").content

        def listen(size: int) -> Callable[[], object]:
            recording = encode_whole(minute * size, "flac")
            return lambda: client.audio.transcriptions.create(model="whisper-base", file=recording)

        def watch(size: int) -> Callable[[], object]:
            clip = video(quadrants().resize((640, 360)).rotate(angle) for angle in range(100 * size))
            url = "data:video/mp4;base64," + base64.b64encode(clip).decode()
            content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "Describe it."}]
            messages = [{"role": "user", "content": content}]
            return lambda: client.chat.completions.create(model="smolvlm", messages=messages, max_tokens=8)

        def crowd(size: int) -> Callable[[], object]:
            return lambda: list(ThreadPoolExecutor(4 * size).map(speak, [1] * 4 * size))

        minute = speak(6)
        cases: dict[str, Callable[[int], Callable[[], object]]] = {
            "120 words to speak": lambda size: lambda: speak(4 * size),
            "A minute to transcribe": listen,
            "10 s of video": watch,
            "4 speech streams": crowd,
        }
        print("| Usual job | Time | Ten times the job | Peak memory | Ten times the job |\n|---|---|---|---|---|")
        for name, case in cases.items():
            (small_s, small_mb), (large_s, large_mb) = (_cost(server, case(size)) for size in (1, 10))
            print(f"| {name} | {small_s:.1f} s | {large_s:.1f} s | {small_mb:.0f} MB | {large_mb:.0f} MB |", flush=True)


def _cost(server: Server, work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most memory that the server's processes held together."""
    processes, done = [psutil.Process(server.process.pid), *server.children()], threading.Event()

    def peak_mb() -> float:
        peak = 0
        while not done.wait(0.05):
            peak = max(peak, sum(process.memory_info().rss for process in processes))
        return peak / 1e6

    with ThreadPoolExecutor(1) as thread:
        watching, started = thread.submit(peak_mb), time.perf_counter()
        try:
            work()
        finally:
            done.set()
        return time.perf_counter() - started, watching.result()


def main() -> None:
    cases = {case.__name__: case for case in (streams, overload, scaling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=[*cases, "all"], default="all")
    chosen = parser.parse_args().cases
    for name in cases if "all" in chosen else chosen:
        cases[name]()


if __name__ == "__main__":
    main()
