"""One response of the Responses API: recalls what it follows, generates it, and stores it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgspec

from gateway.broker.base import BrokerError
from gateway.broker.messages import Chat, Done, Token
from gateway.errors import ApiError, quoted
from gateway.pipelines.chat.cascade import ReplyEvent, reply
from gateway.pipelines.chat.messages import load_messages
from gateway.pipelines.context import RequestContext
from gateway.storage.responses import ResponseStore, StoredResponse
from gateway.wire.common import Json
from gateway.wire.decoding import convert
from gateway.wire.response_events import ResponseBuilder, response_of_item
from gateway.wire.responses import Item, ItemReference, ResponsesRequest

_MAX_REFERRED_RESPONSES = 1000


def response_store(context: RequestContext) -> ResponseStore:
    return ResponseStore(context.services.broker, context.services.config.responses, context.tenant)


class ResponseRun:
    """Answers one request to the Responses API."""

    def __init__(
        self, context: RequestContext, request: ResponsesRequest, recent: dict[str, bytes] | None = None
    ) -> None:
        """`recent` has a connection's own responses, which can be followed even if they were not stored."""
        self.model = context.services.registry.name(request.model, "chat")
        self.builder = ResponseBuilder(request, self.model)
        self._context = context
        self._request = request
        self._recent = recent
        self._settings = context.services.config.responses
        self._store = response_store(context)
        self._recalled: dict[str, StoredResponse | None] = {}
        self._recalled_bytes = 0

    async def events(self) -> AsyncGenerator[Json, None]:
        """Generates the response as stream events. It can be followed by the time that the last is sent."""
        context, request, pool = self._context, self._request, self._context.services.decoding
        task, items = await self._task()
        kept = await pool.run(msgspec.json.encode, items)
        if len(kept) > self._settings.max_mb * 1e6:
            if request.store and self._settings.store:
                message = f"The conversation is over the limit of {self._settings.max_mb:g} MB for a stored response."
                raise ApiError(f"{message} Set `store` to false.", "limit_exceeded", param="store")
            kept = b""
        self.builder.response["store"] = bool(kept) and self._settings.store and request.store is not False

        made: AsyncGenerator[ReplyEvent, None]
        if request.prompt_cache_options.prewarm:
            made = _only(await self._prefill(task))
        else:
            made = reply(context, self.model, task) if request.generate else _only(Done())
        async with aclosing(made):
            async for event in made:
                for step in self.builder.add(event) if isinstance(event, Token | Done) else ():
                    if kept and step["type"] in ("response.completed", "response.incomplete"):
                        await self._save(kept)
                    yield step

    async def count_input_tokens(self) -> int:
        task, _ = await self._task()
        return (await self._prefill(task)).input_tokens

    async def _task(self) -> tuple[Chat, list[Item]]:
        """What the model is asked, and the items that it is made of, earlier turns included."""
        task = self._request.task()
        self._context.services.registry.require(self.model, "chat")
        history = await self._history()
        items = [await self._resolved(item, index) for index, item in enumerate(self._request.items())]
        task.messages = await load_messages(self._context, self._request.turns(history, items), "input")
        return task, [*history, *items]

    async def _prefill(self, task: Chat) -> Done:
        """Has the model read the prompt into its cache, and gives the usage of that."""
        task.prompt_only = True
        async with aclosing(reply(self._context, self.model, task)) as events:
            (done,) = [event async for event in events if isinstance(event, Done)]
        return Done(input_tokens=done.input_tokens, cached_tokens=done.cached_tokens)

    async def _save(self, input: bytes) -> None:
        """Stores the response with its input.

        If the broker is away, the reply still goes out, and has expired early.
        """
        response = self.builder.response
        encoded = msgspec.json.encode({"response": response, "input": msgspec.Raw(input)})
        if self._recent is not None:
            self._recent[response["id"]] = encoded
        if response["store"]:
            with suppress(BrokerError):
                await self._store.put(response["id"], encoded)

    async def _history(self) -> list[Item]:
        """The input and output items of the response that this one follows."""
        if not (id := self._request.previous_response_id):
            return []
        if not (previous := await self._recall(id)):
            message = f"Previous response with id {quoted(id)} not found.{self._why_lost()}"
            raise ApiError(message, "previous_response_not_found", param="previous_response_id")
        return await self._context.services.decoding.run(_items, [*previous.input, *previous.response["output"]])

    async def _resolved(self, item: Item, index: int) -> Item:
        """The item itself or, for a reference, the stored item that it names."""
        if not isinstance(item, ItemReference):
            return item
        stored = await self._recall(response_of_item(item.id))
        if not (found := [each for each in (stored.response["output"] if stored else ()) if each["id"] == item.id]):
            message = f"Item with id {quoted(item.id)} not found.{self._why_lost()}"
            raise ApiError(message, "item_not_found", status=404, param=f"input[{index}]")
        # A short id stands for a long text, so the body's size does not bound these.
        self._recalled_bytes += len(msgspec.json.encode(found))
        if self._recalled_bytes > self._settings.max_mb * 1e6 or len(self._recalled) > _MAX_REFERRED_RESPONSES:
            limits = f"{self._settings.max_mb:g} MB or {_MAX_REFERRED_RESPONSES:,} responses"
            raise ApiError(f"The items that are referred to exceed the limit of {limits}.", "limit_exceeded")
        return _items(found)[0]

    async def _recall(self, id: str) -> StoredResponse | None:
        """An earlier response, from this connection's own or from the store."""
        if id not in self._recalled:
            recent = (self._recent or {}).get(id)
            stored = msgspec.json.decode(recent, type=StoredResponse) if recent else await self._store.get(id)
            # Only the previous response's input is of use, and it is the first to be asked for.
            self._recalled[id] = stored and StoredResponse(stored.response, [])
            return stored
        return self._recalled[id]

    def _why_lost(self) -> str:
        """A sentence for an error, on why a response may not be stored."""
        if not self._settings.store:
            return " This server stores no responses, so set `store` to false and send the whole conversation."
        return f" Responses are kept for {self._settings.lifetime_s:g} s, unless `store` is false."


def _items(items: list[Json]) -> list[Item]:
    return convert(items, list[Item])


async def _only(done: Done) -> AsyncGenerator[Done, None]:
    """A reply that has no event but its last."""
    yield done
