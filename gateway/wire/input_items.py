"""A stored response's input, as the pages of items that `/v1/responses/{id}/input_items` lists."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gateway.errors import invalid, quoted
from gateway.wire.common import Json


class PageRequest(Struct):
    after: str | None = None
    """The id of the last item on the page before."""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    """The most items on a page."""
    order: Literal["asc", "desc"] = "desc"
    """`asc` lists the oldest first."""


def page_of(response_id: str, stored: list[Json], request: PageRequest) -> Json:
    """One page of a stored response's input items."""
    items: dict[str, Json] = {}
    for index, item in enumerate(stored):
        # Paging goes by id, so each item needs one of its own.
        given = item.get("id")
        items[given if given and given not in items else f"{response_id.replace('resp', 'item')}{index:06x}"] = item
    ids = list(items if request.order == "asc" else reversed(items))
    if request.after is not None:
        if request.after not in items:
            raise invalid("after", f"the response has no input item {quoted(request.after)}")
        ids = ids[ids.index(request.after) + 1 :]
    shown = ids[: request.limit]
    return {
        "object": "list",
        "data": [_listed(id, items[id]) for id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": len(ids) > len(shown),
    }


def _listed(id: str, item: Json) -> Json:
    """A stored item, with the fields that a request may leave out and a listed item must have."""
    listed = item | {"id": id, "status": "completed"}
    if item["type"] == "reasoning":
        listed["summary"] = []
    elif item["type"] == "message":
        parts = [{"text": item["content"]}] if isinstance(item["content"], str) else item["content"]
        text = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        listed["content"] = [part | text if "text" in part else part for part in parts]
    return listed
