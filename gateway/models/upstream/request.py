"""Writes a chat task as the body of a chat completion request."""

import base64
import io
from typing import Any

from PIL import Image

from gateway.broker.messages import Chat, Media, Message
from gateway.media.images import decode_image
from gateway.media.video import sample_frames
from gateway.models.upstream.options import Options
from gateway.models.upstream.order import in_strict_order

Json = dict[str, Any]

_IMAGE_SIDE, _SMALL_SIDE = 2048, 512
_VIDEO_FRAMES = 8
_NO_PARAMETERS = {"type": "object", "properties": {}}


def request_body(task: Chat, model: str, options: Options) -> Json:
    """The JSON body for the task.

    Leaves out what the client did not ask for, since servers refuse fields that they do not know.
    """
    sampling = task.sampling
    optional = {
        options.length_field(): 1 if task.prompt_only else sampling.max_tokens,
        "reasoning_effort": task.effort,
        "top_k": sampling.top_k,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()},
        "stop": sampling.stop,
        "logprobs": sampling.top_logprobs is not None,
        "top_logprobs": sampling.top_logprobs,
    }
    body = {
        **{name: getattr(sampling, name) for name in ("temperature", "top_p") if name not in sampling.unset},
        # The range that every server takes.
        "seed": sampling.seed % 2**31,
        **{key: value for key, value in optional.items() if value},
        **_tools(task),
    }
    if task.json_schema is not None:
        schema = {"name": "reply", "schema": task.json_schema, **({"strict": True} if task.strict_schema else {})}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {
        "stream_options": {"include_usage": True},
        **body,
        **options.extra_body,
        **(options.reasoning_body if task.think else {}),
        "model": model,
        "messages": [_message(message) for message in in_strict_order(task.messages)],
        "stream": True,
    }


def without_oldest(messages: list[Json]) -> list[Json] | None:
    """Drops the older half of the turns, but no leading system message. None if only one turn is left."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return None
    leading = next(index for index, message in enumerate(messages) if message["role"] != "system")
    return messages[:leading] + messages[starts[len(starts) // 2] :]


def _tools(task: Chat) -> Json:
    """The request's tool fields.

    Not every server heeds "none" or a named tool, so it is shown only the tools that it may call.
    """
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters or _NO_PARAMETERS}
        | ({"strict": True} if tool.strict else {})
        for tool in task.tools
        if task.tool_choice != "none" and task.only_tool in (None, tool.name)
    ]
    if not functions:
        return {}
    tools = [{"type": "function", "function": function} for function in functions]
    one_call = {} if task.parallel_tool_calls else {"parallel_tool_calls": False}
    return {"tools": tools, "tool_choice": task.tool_choice, **one_call}


def _message(message: Message) -> Json:
    texts = [part for part in message.parts if isinstance(part, str)]
    written: Json = {"role": message.role, "content": "\n".join(texts)}
    if len(texts) < len(message.parts):
        written["content"] = [each for part in message.parts for each in _parts(part)]
    if message.tool_calls:
        written["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    if message.tool_call_id is not None:
        written["tool_call_id"] = message.tool_call_id
    return written


def _parts(part: str | Media) -> list[Json]:
    """The content parts for a text or a file. A video becomes a few timed pictures."""
    if isinstance(part, str):
        return [{"type": "text", "text": part}]
    if part.kind == "image":
        return [_picture(decode_image(part.data, max_side=_SMALL_SIDE if part.detail == "low" else _IMAGE_SIDE))]
    frames = sample_frames(part.data, fps=1, max_frames=_VIDEO_FRAMES, max_side=_SMALL_SIDE)
    return [each for frame in frames for each in (*_parts(f"At {frame.time_s:.1f} s:"), _picture(frame.image))]


def _picture(image: Image.Image) -> Json:
    """A picture as a content part.

    Always an upright JPEG, since servers differ in the formats that they read and in heeding orientation.
    """
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95, subsampling=0)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
