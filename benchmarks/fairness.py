"""How long one key's small request takes while another key's batch fills the same starter model.

With words as arguments, it runs only the cases whose names hold one of them.

python -m benchmarks.fairness
"""

import base64
import io
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import av
import numpy as np
import soxr
from openai import APITimeoutError, BadRequestError, OpenAI

from benchmarks.chat import STORY
from benchmarks.harness import SENTENCE
from gateway.media.pcm import to_pcm16
from tests.media import human, samples
from tests.servers import serve

Request = Callable[[OpenAI], object]

_numbers = count()


class Case(NamedTuple):
    copies: int
    large: Request
    small: Request
    head_start_s: float = 3


def speak(text: str, client: OpenAI, lexicon: dict[str, str] | None = None) -> object:
    request = {"model": "piper", "voice": "alloy", "input": text, "response_format": "pcm"}
    return client.audio.speech.create(**request, extra_body={"lexicon": lexicon}).content


def transcribe(file: bytes, client: OpenAI) -> object:
    return client.audio.transcriptions.create(model="whisper-base", file=file, language="en")


def chat(tokens: int, client: OpenAI) -> object:
    """Every reply has its full length, since its end is forbidden."""
    messages = [{"role": "user", "content": f"({next(_numbers)}) {STORY}"}]
    return client.chat.completions.create(model="smollm2", messages=messages, max_tokens=tokens, logit_bias={"2": -100})


def abandon(file: bytes, client: OpenAI) -> None:
    """Hangs up after 10 s, which is long enough to have been in another key's way."""
    with suppress(APITimeoutError):
        transcribe(file, client.with_options(timeout=10))


def overflow(client: OpenAI) -> None:
    with suppress(BadRequestError):
        client.chat.completions.create(model="smollm2", messages=[{"role": "user", "content": "word " * 1_400_000}])


def take_turn(pcm: bytes, client: OpenAI) -> None:
    """Sends a sentence and a pause to a call at once, and waits for `semantic_vad` to end the turn."""
    options = {"extra_query": {"intent": "transcription"}, "websocket_connection_options": {"proxy": None}}
    with client.realtime.connect(**options) as call:
        listening = {"turn_detection": {"type": "semantic_vad"}, "transcription": {"language": "en"}}
        call.session.update(session={"type": "transcription", "audio": {"input": listening}})
        for start in range(0, len(pcm), 4800):
            call.input_audio_buffer.append(audio=base64.b64encode(pcm[start : start + 4800]).decode())
        while (event := call.recv()).type != "conversation.item.input_audio_transcription.completed":
            if event.type == "error":
                raise RuntimeError(event.error.message)


def silent_flac(length_s: int) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", samples.RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 10 * samples.RATE), np.int16), format="s16", layout="mono")
        frame.sample_rate = samples.RATE
        for start in range(0, length_s * samples.RATE, frame.samples):
            frame.pts = start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def seconds(request: Request, client: OpenAI, copies: int = 1) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(copies) as threads:
        list(threads.map(request, [client] * copies))
    return time.perf_counter() - started


def cases() -> dict[str, Case]:
    sentence = next(human.sentences("en"))[0]
    long = partial(transcribe, samples.recording(human.monologue("en", 40)[0]))
    clip = partial(transcribe, samples.recording(human.monologue("en", 3)[0][: 3 * samples.RATE]))
    turn = partial(take_turn, to_pcm16(soxr.resample(np.pad(sentence, (0, 5 * samples.RATE)), samples.RATE, 24_000)))
    words, silence = partial(speak, "Is it raining now?"), partial(abandon, silent_flac(6000))
    lexicon = {f"{'w' * 60}{number}": "word" for number in range(5000)}
    return {
        "24 paragraphs; four words": Case(24, partial(speak, f"{SENTENCE} {SENTENCE}"), words),
        "12 recordings of 40 s; one of 3 s": Case(12, long, clip),
        "64 chats of 64 tokens; one of 8": Case(64, partial(chat, 64), partial(chat, 8)),
        "2 silent recordings of 6,000 s; one of 3 s": Case(2, silence, clip),
        "2 silent recordings of 6,000 s; a call's turn": Case(2, silence, turn),
        "2 lexicons of 5,000 long words; a clip of 3 s": Case(2, partial(speak, "Hi.", lexicon=lexicon), clip, 0.1),
        "4 prompts of 7 MB; a chat of 8 tokens": Case(4, overflow, partial(chat, 8), 0.1),
    }


def main() -> None:
    chosen = {name: case for name, case in cases().items() if any(word in name for word in sys.argv[1:] or [""])}
    print("| Batch; small request | Batch alone | Batch, shared | Small alone | Small, shared |\n|---|---|---|---|---|")
    with serve("--model", "piper", "whisper-base", "smollm2", env={"GATEWAY_API_KEYS": "first,second"}) as server:
        first, second = (server.client_with(key).with_options(timeout=900) for key in ("first", "second"))
        batches_s: dict[tuple[Request, int], float] = {}
        for name, (copies, large, small, head_start_s) in chosen.items():
            small_s = min(seconds(small, second) for _ in range(2))
            if (large, copies) not in batches_s:
                batches_s[large, copies] = seconds(large, first, copies)
            with ThreadPoolExecutor(1) as thread:
                batch = thread.submit(seconds, large, first, copies)
                time.sleep(head_start_s)
                shared_s = seconds(small, second)
            times = f"{batches_s[large, copies]:.1f} s | {batch.result():.1f} s | {small_s:.2f} s | {shared_s:.2f} s"
            print(f"| {name} | {times} |", flush=True)


if __name__ == "__main__":
    main()
