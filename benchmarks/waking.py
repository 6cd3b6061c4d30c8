"""The memory of a server whose models are all asleep, and how long each takes to answer from sleep.

    python -m benchmarks.waking [--rounds 3] [PART...]

A time runs from the request to its first audio, its transcript or its first token. Beside it is the processor time that
the model's process had used by then, which depends less on what else the machine is doing.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import psutil

from gateway.config.catalogue import STARTER
from gateway.text.table import format_table
from tests.media.samples import recording, speech
from tests.servers import Server, serve, wait_until

TEXT = "The kitchen light is now on."


def speak(server: Server, model: str) -> None:
    create = server.client.audio.speech.with_streaming_response.create
    with create(model=model, voice="alloy", input=TEXT, response_format="pcm") as reply:
        next(reply.iter_bytes())


def chat(server: Server, model: str) -> None:
    server.client.chat.completions.create(model=model, messages=[{"role": "user", "content": TEXT}], max_tokens=1)


def asleep_memory(server: Server) -> str:
    """Resident memory counts a shared library once for each process, so it errs on the high side."""
    wait_until(lambda: not model_processes(server))
    processes = [psutil.Process(server.process.pid), *server.children()]
    sizes = [size for each in processes if (size := resident_mb(each))]
    return f"{sum(sizes):.0f} MB ({' + '.join(f'{size:.0f}' for size in sizes)})"


def resident_mb(process: psutil.Process) -> float:
    try:
        return process.memory_info().rss / 1e6
    except psutil.NoSuchProcess:
        return 0


def model_processes(server: Server) -> list[psutil.Process]:
    children = server.children()
    own = [each for each in psutil.process_iter(["cmdline"]) if each in children]
    return [each for each in own if "hold-model" in (each.info["cmdline"] or [])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(STARTER), metavar="PART", help=", ".join(STARTER))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sound = recording(speech(TEXT))

    def hear(server: Server, model: str) -> None:
        server.client.audio.transcriptions.create(model=model, file=sound)

    requests: dict[str, Callable[[Server, str], None]] = {"speech": speak, "transcriber": hear}
    rows = [("MODEL", "MEDIAN", "SLOWEST", "PROCESSOR TIME")]
    with serve(config="idle_s = 1") as server:
        print(f"Asleep at the start: {asleep_memory(server)}", flush=True)
        for part in arguments.parts:
            waits_s, used_s = [], []
            for _ in range(arguments.rounds):
                started = time.perf_counter()
                requests.get(part, chat)(server, STARTER[part])
                waits_s.append(time.perf_counter() - started)
                used_s.append(sum(sum(each.cpu_times()[:4]) for each in model_processes(server)))
                memory = asleep_memory(server)
            rows.append((STARTER[part], *(f"{each:.1f} s" for each in (median(waits_s), max(waits_s), median(used_s)))))
        print(f"Asleep after these requests: {memory}\n\n{format_table(rows)}")


if __name__ == "__main__":
    main()
