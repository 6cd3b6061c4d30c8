"""How often a chat model answers a spoken question rightly, and calls the right tool with the right arguments.

    python -m benchmarks.chat_quality smollm2 granite [--show | --latency]

Replies are greedy, under a call's default instructions. Every other request follows a reply that the caller cut off.
An answer is right if it holds the expected word. The requests and their answers are model-written.

--latency times spoken turns instead, with Piper and whisper-base. One server holds a call on each model, and the calls
take turns at each question, so that a busy spell slows them all alike.
"""

import argparse
import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from statistics import median
from typing import Any

import openai

from benchmarks import turn_latency
from gateway.realtime.core.session import DEFAULT_INSTRUCTIONS
from gateway.text.table import format_table
from tests.servers import serve

QUESTIONS = {
    "Um, what's the capital of Japan?": "tokyo",
    "So how many legs does a spider have?": "eight|8",
    "Who wrote Romeo and Juliet again?": "shakespeare",
    "Hey, which planet is the biggest?": "jupiter",
    "What's seven times eight?": "56|fifty.six",
    "Wait, what language do they speak in Brazil?": "portuguese",
    "How many days are there in a leap year?": "366",
    "What do bees make?": "honey",
    "Uh, what's the capital of Australia?": "canberra",
    "Who painted the Mona Lisa?": "vinci",
    "What's the largest ocean?": "pacific",
    "At what temperature does water boil, in Celsius?": "100|hundred",
    "Quick one, what's twelve plus fifteen?": "27|twenty.seven",
    "Which country is the Eiffel Tower in?": "france",
    "What colour do I get if I mix blue and yellow?": "green",
    "How many minutes are in two hours?": "120|hundred (and )?twenty",
    "Remind me, what's the chemical symbol for gold?": "au",
    "Who was the first person on the moon?": "armstrong",
    "What day comes after Thursday?": "friday",
    "Okay, what's the tallest mountain in the world?": "everest",
    "How do you say thank you in Spanish?": "gracias",
    "What's the main ingredient in guacamole?": "avocados?",
    "Which planet is closest to the sun?": "mercury",
    "How many sides does a hexagon have?": "six|6",
    "What money do they use in Japan?": "yen",
    "Sorry, what year did the Second World War end?": "1945",
    "What's the fastest land animal?": "cheetahs?",
    "What's half of ninety?": "45|forty.five",
    "Which gas do plants take in from the air?": "carbon dioxide|co2",
    "And what's the capital of Canada?": "ottawa",
    "What's a baby kangaroo called?": "joeys?",
    "How many players does a soccer team have on the field?": "eleven|11",
    "Who came up with the theory of relativity?": "einstein",
    "What river runs through London?": "thames",
    "What's the opposite of expensive?": "cheap|inexpensive|affordable",
    "How many grams are in a kilogram?": "1,?000|thousand",
    "Hmm, what continent is Egypt in?": "africa",
    "Which month comes before October?": "september",
    "What organ pumps blood around the body?": "heart",
    "Who wrote the Harry Potter books?": "rowling",
}

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = {
    "set_light": ("Turn a room's light on or off", {"room": _TEXT, "state": {"type": "string", "enum": ["on", "off"]}}),
    "get_weather": ("Get the weather in a city", {"city": _TEXT}),
    "set_timer": ("Start a timer", {"minutes": _NUMBER}),
    "set_thermostat": ("Set the temperature of the house", {"degrees": _NUMBER}),
    "add_to_shopping_list": ("Add an item to the shopping list", {"item": _TEXT}),
}
CALLS = {
    "Turn on the kitchen light.": ("set_light", "kitchen", "on"),
    "Um, can you switch off the light in the bedroom?": ("set_light", "bedroom", "off"),
    "Lights off in the garage, please.": ("set_light", "garage", "off"),
    "It's too dark in the hallway.": ("set_light", "hall", "on"),
    "Kill the bathroom light.": ("set_light", "bathroom", "off"),
    "Could I get the office light on?": ("set_light", "office", "on"),
    "Turn on the, uh, the living room lights.": ("set_light", "living", "on"),
    "Turn the kitchen, no wait, the basement light off.": ("set_light", "basement", "off"),
    "What's the weather like in Paris?": ("get_weather", "paris"),
    "Is it raining in Seattle right now?": ("get_weather", "seattle"),
    "Do I need an umbrella in London today?": ("get_weather", "london"),
    "Uh, how hot is it in Madrid?": ("get_weather", "madrid"),
    "Weather for Tokyo, please.": ("get_weather", "tokyo"),
    "I'm flying to Oslo, what's it like outside there?": ("get_weather", "oslo"),
    "Check the weather in New York for me.": ("get_weather", "new york"),
    "Is it snowing in Denver?": ("get_weather", "denver"),
    "Set a timer for ten minutes.": ("set_timer", 10),
    "Um, five minute timer.": ("set_timer", 5),
    "Give me a timer for half an hour.": ("set_timer", 30),
    "Can you time 12 minutes for the pasta?": ("set_timer", 12),
    "Start a timer, twenty five minutes.": ("set_timer", 25),
    "Timer for three, no, four minutes.": ("set_timer", 4),
    "I need a one hour timer.": ("set_timer", 60),
    "Let me know when 45 minutes are up.": ("set_timer", 45),
    "Set the thermostat to 21 degrees.": ("set_thermostat", 21),
    "Make it nineteen degrees in here.": ("set_thermostat", 19),
    "Uh, turn the heating up to 23.": ("set_thermostat", 23),
    "I'm freezing, put the house at twenty four.": ("set_thermostat", 24),
    "Thermostat to 68, please.": ("set_thermostat", 68),
    "Could you lower the temperature to 17?": ("set_thermostat", 17),
    "Cool the house down to 20 degrees.": ("set_thermostat", 20),
    "Set the heat to eighteen for the night.": ("set_thermostat", 18),
    "Add milk to the shopping list.": ("add_to_shopping_list", "milk"),
    "Oh, we're out of eggs, put them on the list.": ("add_to_shopping_list", "egg"),
    "Put, um, olive oil on my shopping list.": ("add_to_shopping_list", "olive oil"),
    "I need to buy batteries.": ("add_to_shopping_list", "batter"),
    "Shopping list, add bananas.": ("add_to_shopping_list", "banana"),
    "Can you add toothpaste to the list?": ("add_to_shopping_list", "toothpaste"),
    "Don't let me forget coffee at the store.": ("add_to_shopping_list", "coffee"),
    "Add rice, I mean pasta, to the shopping list.": ("add_to_shopping_list", "pasta"),
}
CUT_OFF = [
    {"role": "user", "content": "Tell me about the history of bicycles."},
    {"role": "assistant", "content": "The first bicycles appeared in the early nineteenth century, when a"},
]
DECLARED = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": fields, "required": list(fields)},
        },
    }
    for name, (description, fields) in TOOLS.items()
]


def reply(client: openai.OpenAI, model: str, number: int, text: str, **options: Any) -> Any:
    system, history = {"role": "system", "content": DEFAULT_INSTRUCTIONS}, CUT_OFF * (number % 2)
    messages = [system, *history, {"role": "user", "content": text}]
    completion = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=56, **options)
    return completion.choices[0].message


def is_right_answer(text: str, message: Any) -> bool:
    return bool(re.search(rf"\b({QUESTIONS[text]})\b", message.content or "", re.IGNORECASE)) and not message.tool_calls


def is_right_call(text: str, message: Any) -> bool:
    name, *values = CALLS[text]
    if [call.function.name for call in message.tool_calls or []] != [name]:
        return False
    try:
        given = [*map(json.loads(message.tool_calls[0].function.arguments).get, TOOLS[name][1])]
    except ValueError:
        return False
    pairs = zip(values, given, strict=True)
    return all(value == got if isinstance(value, int) else value in str(got).lower() for value, got in pairs)


def score(client: openai.OpenAI, model: str, texts: list[str], judge: Any, show: bool, **options: Any) -> str:
    with ThreadPoolExecutor(8) as pool:
        messages = list(pool.map(lambda each: reply(client, model, *each, **options), enumerate(texts)))
    right = list(map(judge, texts, messages))
    for text, message, is_right in zip(texts, messages, right, strict=True):
        if show and not is_right:
            print(f"{model}: {text} -> {message.content!r} {[call.function for call in message.tool_calls or []]}")
    return f"{sum(right)} of {len(right)} ({sum(right[1::2])} of {len(right[1::2])})"


async def time_turns(models: list[str]) -> str:
    config = "".join(f'cascades."call-{model}".chat = "{model}"\n' for model in models)
    turns: dict[str, list[dict[str, float]]] = {model: [] for model in models}
    with serve("--model", "piper", "whisper-base", config=config) as server:
        async with AsyncExitStack() as stack:
            openers = [
                turn_latency.open_call(server.url, f"call-{each}", turn_latency.DETECTIONS[0]) for each in models
            ]
            calls = [await stack.enter_async_context(opener) for opener in openers]
            for question in turn_latency.QUESTIONS:
                for model, call in zip(models, calls, strict=True):
                    turns[model].append(await turn_latency.gateway_turn(call, question))
    # The first turn warms each call up.
    stages = list(turns[models[0]][0])
    rows = [
        (model, *(f"{median(turn[stage] for turn in turns[model][1:]):.0f}" for stage in stages)) for model in models
    ]
    return format_table([("MODEL", *map(str.upper, stages)), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--show", action="store_true", help="print each wrong reply")
    parser.add_argument("--latency", action="store_true", help="time spoken turns instead")
    arguments = parser.parse_args()
    if arguments.latency:
        print(asyncio.run(time_turns(arguments.models)))
        return
    rows, show = [("MODEL", "ANSWERS (AFTER A CUT)", "TOOL CALLS", "ANSWERS WITH TOOLS OFFERED")], arguments.show
    for model in arguments.models:
        with serve("--model", model) as server:
            client = server.client.with_options(timeout=900)
            answers = score(client, model, list(QUESTIONS), is_right_answer, show)
            calls = score(client, model, list(CALLS), is_right_call, show, tools=DECLARED)
            both = score(client, model, list(QUESTIONS)[:20], is_right_answer, show, tools=DECLARED)
        rows.append((model, answers, calls, both))
        print(format_table(rows), flush=True)


if __name__ == "__main__":
    main()
