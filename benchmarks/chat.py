"""Chat on a CPU, beside another OpenAI-compatible server that has the same model, such as llama.cpp's.

    llama-server -m SmolLM2-360M-Instruct-Q8_0.gguf --ctx-size 8192 --parallel 8 --kv-unified --port 8080
    python -m benchmarks.chat smollm2-360m --peer http://127.0.0.1:8080

Both get the same greedy requests through the `openai` SDK. They take turns, and each figure is a median.
"""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import openai

from benchmarks.harness import SENTENCE, clock
from tests.servers import serve

STORY = "Write a long story about a lighthouse keeper."
NEW_TOKENS = 64
_SENTENCE_TOKENS = 31


class Reply(NamedTuple):
    prompt_tokens: int
    tokens: int
    reading_s: float
    writing_s: float


Ask = Callable[[str, int], Awaitable[Reply]]


async def ask(client: openai.AsyncOpenAI, model: str, text: str, max_tokens: int) -> Reply:
    started, arrivals = time.perf_counter(), []
    async for chunk in await client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": text}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        arrivals += [time.perf_counter() for choice in chunk.choices if choice.delta.content]
    assert chunk.usage
    return Reply(
        chunk.usage.prompt_tokens, chunk.usage.completion_tokens, arrivals[0] - started, arrivals[-1] - arrivals[0]
    )


def long_prompt(tokens: int) -> str:
    return " ".join([*[SENTENCE] * (tokens // _SENTENCE_TOKENS), STORY])


async def writing(clients: int, ask: Ask, turn: int) -> float:
    """The numbers keep a prefix cache from skipping the prompt."""
    started = clock()
    replies = await asyncio.gather(*(ask(f"({turn}.{n} of {clients}) {STORY}", NEW_TOKENS) for n in range(clients)))
    return sum(each.tokens for each in replies) / (clock() - started)


async def reading(ask: Ask, turn: int) -> float:
    reply = await ask(f"({turn}) {long_prompt(1000)}", 1)
    return reply.prompt_tokens / reply.reading_s


async def writing_late(ask: Ask, turn: int) -> float:
    """Reading is not timed, so the prompt may come from the cache."""
    reply = await ask(long_prompt(4000), NEW_TOKENS)
    return (reply.tokens - 1) / reply.writing_s


CASES = {
    "Writing, 1 client": partial(writing, 1),
    "Writing, 8 clients": partial(writing, 8),
    "Reading a prompt of 1,000 tokens": reading,
    "Writing after a prompt of 4,000": writing_late,
}


async def compare(urls: list[str], model: str, turns: int, cases: list[int]) -> None:
    sides = [partial(ask, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused"), model) for url in urls]
    for side in sides:
        await side(STORY, 8)
    print("| Tokens a second | omni-gateway | Peer | Ratio |\n|---|---|---|---|")
    for name, case in (list(CASES.items())[number - 1] for number in cases):
        rates = [[await case(side, turn) for side in sides] for turn in range(turns)]
        ours, theirs = map(median, zip(*rates, strict=True))
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a catalogue name or a hub id")
    parser.add_argument("--peer", required=True, metavar="URL", help="without /v1")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--cases", type=int, nargs="+", default=[1, 2, 3, 4], help="which rows, from 1 to 4")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    config = f'models."{arguments.model}".precision = "{arguments.precision}"'
    with serve("--model", arguments.model, config=config) as server:
        asyncio.run(compare([server.url, arguments.peer], arguments.model, arguments.turns, arguments.cases))


if __name__ == "__main__":
    main()
