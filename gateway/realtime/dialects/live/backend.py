"""Delegation to a chat model with tools, in the shape of the Responses API."""

from collections.abc import Callable
from contextlib import aclosing

import msgspec

from gateway.broker.messages import Done, Token
from gateway.errors import ApiError, about
from gateway.ids import new_id
from gateway.pipelines.chat.cascade import reply
from gateway.pipelines.chat.messages import load_messages
from gateway.pipelines.context import RequestContext
from gateway.realtime.call import Call
from gateway.text.split import Splitter
from gateway.wire import live, responses
from gateway.wire.common import Json
from gateway.wire.decoding import convert
from gateway.wire.response_events import ResponseBuilder

Item = responses.MessageItem | responses.CallItem | responses.CallOutputItem

_MAX_ITEMS = 1000
_MAX_BYTES = 64_000_000


def backend_model(request: RequestContext, settings: live.Backend) -> str:
    """The name of the chat model that the settings delegate to. Raises if it cannot serve them."""
    registry = request.services.registry
    with about("session.delegation.responses"):
        request.check_model(name := registry.require(registry.name(settings.model, "chat"), "chat").name)
        _request(settings, "", []).task()
    return name


class Backend:
    """The chat model that a Live session delegates to: keeps its conversation, and runs its responses."""

    def __init__(
        self, call: Call, send: Callable[[Json], None], say: Callable[[str], None], done: Callable[[bool], None]
    ) -> None:
        """`say` is given each sentence that it writes, and `done` whether a response ended in tool calls."""
        self.is_running = False
        self.interrupted = False
        """Whether the caller has spoken over the response under way."""
        self._call, self._context = call, call.context
        self._send, self._say, self._done = send, say, done
        self._items: list[tuple[Item, int]] = []
        self._open_delegation: str | None = None
        """That whose tool calls are waiting for their results."""

    def add(self, item: Item) -> None:
        """Adds an item to the backend's conversation, dropping the oldest beyond the limits."""
        self._items.append((item, len(msgspec.json.encode(item))))
        while len(self._items) > _MAX_ITEMS or sum(size for _, size in self._items) > _MAX_BYTES:
            self._items.pop(0)

    def start(self, settings: live.Backend, *, continues: bool) -> None:
        """Starts a response: to a new turn or, if it `continues`, to the results of its tool calls."""
        request = _request(settings, self._call.session.instructions, [item for item, _ in self._items])
        if continues and self._open_delegation and request.tool_choice != "none":
            # Or a forced call would be followed by another, and never by an answer.
            request.tool_choice = "auto"
        builder = ResponseBuilder(request, self._context.services.registry.name(settings.model, "chat"))
        delegation_id = self._open_delegation if continues else None
        if delegation_id is None:
            delegation_id = new_id("del_")
            fields = {"type": "delegation", "target": "responses", "response_id": builder.response["id"]}
            delegation = {"id": delegation_id, **fields}
            self._send({"type": "session.delegation.created", "delegation": delegation})
        self.is_running, self.interrupted, self._open_delegation = True, False, None
        self._context.start(self._run(request, builder, delegation_id))

    async def _run(self, request: responses.ResponsesRequest, builder: ResponseBuilder, delegation_id: str) -> None:
        """Generates one response, keeps its output, and reports its end or its failure."""

        def send(event: Json) -> None:
            """Wraps a Responses event for the Live client, without the response's bulky fields."""
            if "response" in event:
                event["response"] = event["response"] | {"instructions": None, "tools": [], "output": []}
            self._send({"type": "response.event", "event": event, "delegation_id": delegation_id})

        try:
            await self._generate(request, builder, send)
            for made in builder.response["output"]:
                if made["type"] in ("message", "function_call"):
                    self.add(convert(made, Item))  # type: ignore[arg-type]
                if made["type"] == "function_call":
                    self._open_delegation = delegation_id
        except Exception as error:
            failure: ApiError = self._context.explain(error)
            send(builder.fail(failure)[0])
            self._call.refuse(failure)
        self.is_running = False
        self._done(self._open_delegation is not None)

    async def _generate(
        self, request: responses.ResponsesRequest, builder: ResponseBuilder, send: Callable[[Json], None]
    ) -> None:
        """Streams the model's reply as Responses events, and has each sentence spoken."""
        context, task, splitter, calls_tools = self._context.new_request(), request.task(), Splitter(), False
        task.messages = await load_messages(context, request.turns([], request.items()), "item")
        async with aclosing(reply(context, builder.response["model"], task)) as events:
            async for event in events:
                await self._context.drain()
                # Half a tool call would be of no use, so only an answer in words is cut short.
                event = Done() if self.interrupted and not calls_tools else event
                if not isinstance(event, Token | Done):
                    continue
                for step in builder.add(event):
                    send(step)
                for piece in splitter.push(event.text) if isinstance(event, Token) else splitter.flush():
                    if piece.spoken and not self.interrupted:
                        self._say(piece.source)
                if isinstance(event, Done):
                    return
                calls_tools |= bool(event.calls)


def _request(settings: live.Backend, instructions: str, items: list[Item]) -> responses.ResponsesRequest:
    """The backend's settings and conversation as a Responses request."""
    return responses.ResponsesRequest(
        model=settings.model,
        input=list(items),
        instructions="\n\n".join(filter(None, [instructions, settings.instructions])),
        max_output_tokens=settings.max_output_tokens,
        tools=settings.tools,
        tool_choice="none" if getattr(settings.tool_choice, "mode", None) == "none" else settings.tool_choice,
        parallel_tool_calls=settings.parallel_tool_calls,
        reasoning=settings.reasoning or responses.Reasoning(),
        truncation="auto",
        store=False,
    )
