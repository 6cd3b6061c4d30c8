"""The playground: its page, its files, and its overview of the fleet. Only `/` is part of the stable surface."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from litestar import Request, Response, get
from litestar.exceptions import NotFoundException
from litestar.params import FromPath, FromQuery

from gateway.broker.admission import PRIORITIES, queue_name
from gateway.broker.messages import Lease, ModelInfo
from gateway.errors import ApiError
from gateway.http.auth import authenticate
from gateway.pipelines.context import RequestContext, Services
from gateway.pipelines.registry import ModelRegistry
from gateway.pipelines.retries import broker_unavailable
from gateway.wire.common import Json

_WEB = Path(__file__).parent.parent / "web"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Read once, so a client's path is only ever a key here.
_FILES = {path.relative_to(_WEB).as_posix(): path.read_bytes() for path in _WEB.rglob("*") if path.suffix in _TYPES}
_HEADERS = {
    # Trusted Types make the browser refuse any string as markup, so text cannot become anything else.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@get("/")
async def page() -> Response[bytes]:
    return _file("index.html")


@get("/playground/files/{name:path}")
async def page_file(name: FromPath[str]) -> Response[bytes]:
    return _file(name.removeprefix("/"))


@get("/playground/overview")
async def overview(request: Request, check_voices: FromQuery[bool] = False) -> Json:
    """Its shape follows the page's needs, and may change in any release."""
    context = authenticate(request)
    services, registry = context.services, context.services.registry
    if not services.dispatcher.connected:
        raise broker_unavailable(services.dispatcher.failure)
    models = [name for name in registry.models() if context.may_use(name)]
    cascades = [name for name in registry.cascades() if registry.parts(name)["chat"] in models]
    workers = [_load(id, lease, models) for id, lease in sorted(services.dispatcher.leases.items())]
    return {
        "models": [_abilities(services, name) for name in [*cascades, *models]],
        "defaults": {tab: name for tab, name in _defaults(registry).items() if name in [*cascades, *models]},
        "workers": [worker for worker in workers if worker["models"]],
        "queues": {model: await _waiting(services, model) for model in models},
        "limited": context.key.models is not None,
        **await _custom_voices(context, check_voices),
    }


def _file(name: str) -> Response[bytes]:
    if name not in _FILES:
        raise NotFoundException
    return Response(_FILES[name], media_type=_TYPES[Path(name).suffix], headers=_HEADERS)


def _abilities(services: Services, name: str) -> Json:
    """What a model or cascade can do, as far as workers have announced it."""
    registry = services.registry
    models, parts = registry.models(), registry.parts(name)
    members = list(dict.fromkeys(parts.values())) or [name]
    infos = [info for member in members if (info := models.get(member))]
    lead = models.get(parts.get("chat", name))
    speaker = lead if lead and lead.voices else models.get(parts.get("speech", name))
    return {
        "name": name,
        "task": lead.task if lead else "chat" if parts else None,
        "parts": members if parts else [],
        "awaited": [member for member in members if not registry.is_ready(member)],
        "state": registry.state(name),
        "random_weights": any(info.random_weights for info in infos),
        "takes": sorted({kind for info in infos for kind in _takes(info)}),
        "voices": [voice.name for voice in speaker.voices] if speaker else [],
        "clones": bool(speaker and speaker.clones),
        "speakers": bool(lead and lead.voiceprints),
        "problem": " ".join(_problems(services, members)),
        "designs": bool(speaker and speaker.designs),
    }


def _problems(services: Services, names: list[str]) -> Iterator[str]:
    """Why those models that have a worker are not ready, such as an upstream server that is down."""
    for name in names:
        hosts = [lease.models[name] for lease in services.dispatcher.leases.values() if name in lease.models]
        if hosts and all(host.problem for host in hosts):
            yield f"{name} is not ready: {hosts[0].problem}."


async def _custom_voices(context: RequestContext, check_audio: bool) -> Json:
    voices = context.services.voices
    listing, described, damaged = await voices.list(context.tenant), [], {}
    uses = Counter(record.name.casefold() for record in listing.records.values())
    for id, record in listing.records.items():
        label = record.name if uses[record.name.casefold()] == 1 else f"{record.name} ({id[-6:]})"
        described.append({"id": id, "name": record.name, "label": label, "prompt": record.prompt})
        try:
            if check_audio:
                await voices.sample(context.tenant, id, record)
        except ApiError as error:
            damaged[id] = error.message
    unreadable = [{"id": id, "label": id, "damage": error.message} for id, error in listing.unreadable.items()]
    checked = {"damagedVoices": damaged} if check_audio else {}
    return {"customVoices": described, "unreadableVoices": unreadable, **checked}


def _takes(info: ModelInfo) -> list[str]:
    return ["audio"] if info.task in ("transcription", "duplex") else [*info.media]


def _defaults(registry: ModelRegistry) -> dict[str, str]:
    speech = registry.name("", "speech")
    transcriber = registry.name("", "transcription")
    return {
        "speech": registry.parts(speech).get("speech", speech),
        "transcribe": registry.parts(transcriber).get("transcriber", transcriber),
        "chat": registry.name("", "chat"),
        "call": registry.name("", "realtime"),
    }


def _load(id: str, lease: Lease, models: list[str]) -> Json:
    hosted = {name: lease.models[name] for name in models if name in lease.models}
    loads = [
        {"name": name, "jobs": each.jobs, "max_jobs": each.info.max_jobs, "state": each.state}
        for name, each in hosted.items()
    ]
    return {"id": id, "device": lease.device, "models": loads}


async def _waiting(services: Services, model: str) -> dict[str, int]:
    return {priority: len(await services.broker.waiting(queue_name(model, priority))) for priority in PRIORITIES}


HANDLERS = [page, page_file, overview]
