"""The model calls a function, and answers from its result: python examples/tool_call.py "What time is it in Tokyo?" """

import json
import os
import sys
from datetime import datetime
from zoneinfo import ZoneInfo

from openai import OpenAI

ZONES = {"London": "Europe/London", "New York": "America/New_York", "Tokyo": "Asia/Tokyo"}
CLOCK = {
    "name": "local_time",
    "description": "Tell the time in a city.",
    "parameters": {"type": "object", "properties": {"city": {"enum": list(ZONES)}}, "required": ["city"]},
}


def local_time(city: str) -> str:
    return f"It is {datetime.now(ZoneInfo(ZONES[city])):%H:%M} in {city}."


client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)
messages = [{"role": "user", "content": sys.argv[1]}]

# The call is forced, so that this works with any model. Without `tool_choice`, the model decides.
reply = client.chat.completions.create(
    model="assistant",
    messages=messages,
    tools=[{"type": "function", "function": CLOCK}],
    tool_choice="required",
    parallel_tool_calls=False,
    temperature=0,
)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    result = local_time(**json.loads(call.function.arguments))
    print(f"{call.function.name}({call.function.arguments}): {result}")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

reply = client.chat.completions.create(model="assistant", messages=messages, temperature=0, max_tokens=40)
print(reply.choices[0].message.content)
