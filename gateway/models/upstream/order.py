"""Puts a conversation in the order that strict servers and chat templates insist on."""

from collections import defaultdict, deque

from msgspec.structs import replace

from gateway.broker.messages import Message

_OPENING = "(The conversation begins.)"
_NO_RESULT = "(There is no result yet.)"


def in_strict_order(messages: list[Message]) -> list[Message]:
    """One system message at most, then the user and the assistant in turn, with each call followed by its result."""
    ordered: list[Message] = []
    answered: set[int | None] = set()
    results: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for index, message in enumerate(messages):
        if message.role == "tool":
            results[message.tool_call_id].append(index)
    for index, message in enumerate(messages):
        if index in answered:
            continue
        is_leading = all(earlier.role == "system" for earlier in ordered)
        if message.role == "tool" or (message.role == "system" and not is_leading):
            label = "Result of a tool:" if message.role == "tool" else "Instruction:"
            message = Message("user", [label, *message.parts])
        if message.role == "assistant" and is_leading:
            ordered.append(Message("user", [_OPENING]))
        if ordered and ordered[-1].role == message.role:
            message = replace(message, parts=[*ordered.pop().parts, *message.parts])
        ordered.append(message)
        for call in message.tool_calls:
            waiting = results[call.id] or results[None]
            while waiting and waiting[0] < index:
                waiting.popleft()
            found = waiting.popleft() if waiting else None
            answered.add(found)
            ordered.append(Message("tool", [_NO_RESULT] if found is None else messages[found].parts, [], call.id))
    return ordered if ordered and ordered[-1].role != "system" else [*ordered, Message("user", [_OPENING])]
