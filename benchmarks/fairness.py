"""How long one key's small request takes while another key's batch fills the same starter model.

python -m benchmarks.fairness
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

from openai import OpenAI

from benchmarks.chat import STORY
from benchmarks.harness import SENTENCE
from tests.media import human, samples
from tests.servers import serve

Request = Callable[[OpenAI], object]

HEAD_START_S = 3
_numbers = count()


def speak(text: str, client: OpenAI) -> object:
    return client.audio.speech.create(model="piper", voice="alloy", input=text, response_format="pcm").content


def transcribe(file: bytes, client: OpenAI) -> object:
    return client.audio.transcriptions.create(model="whisper-base", file=file, language="en")


def chat(tokens: int, client: OpenAI) -> object:
    """Every reply has its full length, since its end is forbidden."""
    messages = [{"role": "user", "content": f"({next(_numbers)}) {STORY}"}]
    return client.chat.completions.create(model="smollm2", messages=messages, max_tokens=tokens, logit_bias={"2": -100})


def seconds(request: Request, client: OpenAI, copies: int = 1) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(copies) as threads:
        list(threads.map(request, [client] * copies))
    return time.perf_counter() - started


def main() -> None:
    long, short = samples.recording(human.monologue("en", 40)[0]), samples.recording(samples.jfk()[: 3 * samples.RATE])
    cases: dict[str, tuple[int, Request, Request]] = {
        "24 paragraphs; four words": (
            24,
            partial(speak, f"{SENTENCE} {SENTENCE}"),
            partial(speak, "Is it raining now?"),
        ),
        "12 recordings of 40 s; one of 3 s": (12, partial(transcribe, long), partial(transcribe, short)),
        "64 chats of 64 tokens; one of 8": (64, partial(chat, 64), partial(chat, 8)),
    }
    print("| Batch; small request | Batch alone | Batch, shared | Small alone | Small, shared |\n|---|---|---|---|---|")
    with serve("--model", "piper", "whisper-base", "smollm2", env={"GATEWAY_API_KEYS": "first,second"}) as server:
        first, second = (server.client_with(key).with_options(timeout=900) for key in ("first", "second"))
        for name, (copies, large, small) in cases.items():
            small_s, batch_s = min(seconds(small, second) for _ in range(2)), seconds(large, first, copies)
            with ThreadPoolExecutor(1) as thread:
                batch = thread.submit(seconds, large, first, copies)
                time.sleep(HEAD_START_S)
                shared_s = seconds(small, second)
            print(
                f"| {name} | {batch_s:.1f} s | {batch.result():.1f} s | {small_s:.2f} s | {shared_s:.2f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
