"""POST /v1/responses, without stored state."""

from contextlib import aclosing

from gateway.broker.messages import Done, Token
from gateway.http.exchange import Exchange, endpoint
from gateway.pipelines.cascade import reply
from gateway.pipelines.context import RequestContext
from gateway.pipelines.messages import load_messages
from gateway.wire.response_events import ResponseBuilder
from gateway.wire.responses import ResponsesRequest


@endpoint("/v1/responses", "responses")
async def create_response(exchange: Exchange, context: RequestContext) -> None:
    registry = context.services.registry
    request = await exchange.json(ResponsesRequest)
    name = exchange.model = registry.name(request.model, "chat")
    task = request.task()
    registry.require(name, "chat")
    task.messages = await load_messages(context, request.turns(), "input")

    builder = ResponseBuilder(request, name)
    exchange.failure_events = builder.fail
    async with aclosing(reply(context, name, task)) as events:
        async for event in events:
            if isinstance(event, Token | Done):
                for step in builder.add(event):
                    if request.stream:
                        await exchange.write_event(step, named=True)
    if not request.stream:
        await exchange.reply(builder.response)


HANDLERS = [create_response]
