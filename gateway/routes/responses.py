"""/v1/responses over HTTP."""

from contextlib import aclosing

from litestar import Request, delete, get
from litestar.params import FromPath

from gateway.errors import ApiError, quoted
from gateway.http.auth import authenticate
from gateway.http.exchange import Exchange, endpoint
from gateway.pipelines.chat.responses import ResponseRun, response_store
from gateway.pipelines.context import RequestContext
from gateway.wire.common import Json
from gateway.wire.decoding import convert, unsupported
from gateway.wire.input_items import PageRequest, page_of
from gateway.wire.responses import ResponsesRequest


@endpoint("/v1/responses", "responses")
async def create_response(exchange: Exchange, context: RequestContext) -> None:
    request = await exchange.json(ResponsesRequest)
    run = ResponseRun(context, request)
    exchange.model, exchange.failure_events = run.model, run.builder.fail
    async with aclosing(run.events()) as events:
        async for event in events:
            if request.stream:
                await exchange.write_event(event, named=True)
    if not request.stream:
        await exchange.reply(run.builder.response)


@endpoint("/v1/responses/input_tokens", "input_tokens")
async def count_input_tokens(exchange: Exchange, context: RequestContext) -> None:
    run = ResponseRun(context, await exchange.json(ResponsesRequest))
    exchange.model = run.model
    await exchange.reply({"object": "response.input_tokens", "input_tokens": await run.count_input_tokens()})


@get("/v1/responses/{id:str}/input_items")
async def list_input_items(request: Request, id: FromPath[str]) -> Json:
    store = response_store(authenticate(request))
    page = convert(dict(request.query_params), PageRequest, from_text=True)
    if not (stored := await store.get(id)):
        raise _not_found(id)
    return page_of(id, stored.input, page)


@get("/v1/responses/{id:str}")
async def get_response(request: Request, id: FromPath[str]) -> Json:
    store = response_store(authenticate(request))
    if request.query_params.get("stream") == "true":
        raise unsupported("stream", "only a finished response is stored")
    if not (stored := await store.get(id)):
        raise _not_found(id)
    return stored.response


@delete("/v1/responses/{id:str}", status_code=200)
async def delete_response(request: Request, id: FromPath[str]) -> Json:
    if not await response_store(authenticate(request)).delete(id):
        raise _not_found(id)
    return {"id": id, "object": "response.deleted", "deleted": True}


def _not_found(id: str) -> ApiError:
    return ApiError(f"Response with id {quoted(id)} not found.", "response_not_found", status=404)


HANDLERS = [create_response, count_input_tokens, list_input_items, get_response, delete_response]
