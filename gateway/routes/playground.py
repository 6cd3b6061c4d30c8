"""The playground: its page, its files, and its overview of the fleet. Only `/` is part of the stable surface."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from tempfile import TemporaryFile

from litestar import Request, Response, get
from litestar.exceptions import NotFoundException
from litestar.params import FromPath, FromQuery

from gateway.broker.admission import PRIORITIES, queue_name
from gateway.broker.messages import Audio, Done, Lease, ModelInfo
from gateway.errors import ApiError
from gateway.http.auth import authenticate
from gateway.http.exchange import Exchange, endpoint
from gateway.media.encode import CONTENT_TYPES
from gateway.pipelines.context import RequestContext, Services
from gateway.pipelines.registry import ModelRegistry
from gateway.pipelines.retries import broker_unavailable
from gateway.pipelines.speech.output import encoded
from gateway.wire.common import Json
from gateway.wire.decoding import convert
from gateway.wire.speech import SpeechSettings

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
    """The models, workers, queues and voices that the playground shows. Its shape may change in any release."""
    context = authenticate(request)
    services, registry = context.services, context.services.registry
    if not services.dispatcher.connected:
        raise broker_unavailable(services.dispatcher.failure)
    models = [name for name in registry.models() if context.may_use(name)]
    cascades = [name for name in registry.cascades() if registry.parts(name)["chat"] in models]
    workers = [_worker_load(id, lease, models) for id, lease in sorted(services.dispatcher.leases.items())]
    return {
        "models": [_abilities(context, name) for name in [*cascades, *models]],
        "defaults": {tab: name for tab, name in _defaults(registry).items() if name in [*cascades, *models]},
        "workers": [worker for worker in workers if worker["models"]],
        "queues": {model: await _queue_depths(services, model) for model in models},
        "limited": context.key.models is not None,
        **await _custom_voices(context, check_voices),
    }


@endpoint("/playground/encode", "playground_encode")
async def encode(exchange: Exchange, context: RequestContext) -> None:
    """Makes a file of the PCM that the page has played, so that a download is that take, and needs no second one."""
    settings = convert(dict(exchange.request.query_params), SpeechSettings, from_text=True)

    async def speech() -> AsyncGenerator[Audio | Done, None]:
        async for piece in exchange.body():
            yield Audio(piece)
        yield Done()

    with TemporaryFile() as file:
        async for _ in encoded(context, speech(), settings, file):
            pass
        await exchange.reply_with_file(file, CONTENT_TYPES[settings.response_format])


def _file(name: str) -> Response[bytes]:
    """Serves one of the playground's files."""
    if name not in _FILES:
        raise NotFoundException
    return Response(_FILES[name], media_type=_TYPES[Path(name).suffix], headers=_HEADERS)


def _abilities(context: RequestContext, name: str) -> Json:
    """What a model or cascade can do for this key, as far as workers have announced it."""
    services, registry = context.services, context.services.registry
    models = registry.models()
    parts = {part: model for part, model in registry.parts(name).items() if context.may_use(model)}
    members = list(dict.fromkeys(parts.values())) or [name]
    infos = [info for member in members if (info := models.get(member))]
    lead = models.get(parts.get("chat", name))
    speaker = lead if lead and lead.voices else models.get(parts.get("speech", name))
    transcriber = registry.parts(name).get("transcriber") or _defaults(registry)["transcribe"]
    return {
        "name": name,
        "task": lead.task if lead else "chat" if parts else None,
        "parts": members if parts else [],
        "awaited": [member for member in members if not registry.is_ready(member)],
        **{state: [each for each in members if registry.state(each) == state] for state in ("asleep", "loading")},
        "random_weights": any(info.random_weights for info in infos),
        "takes": sorted({kind for info in infos for kind in _input_kinds(info)}),
        "voices": [voice.name for voice in speaker.voices] if speaker else [],
        "clones": bool(speaker and speaker.clones),
        "speakers": bool(lead and lead.voiceprints),
        "transcribes_calls": transcriber in models and context.may_use(transcriber),
        "problem": " ".join(_problems(services, members)),
        "designs": bool(speaker and speaker.designs),
    }


def _problems(services: Services, names: list[str]) -> Iterator[str]:
    """Why those models that have had a worker are not ready, such as an upstream server that is down."""
    stopped = []
    for name in names:
        hosts = list(services.dispatcher.hosts(name).values())
        if hosts and all(host.problem for host in hosts):
            yield f"{name} is not ready: {hosts[0].problem}."
        elif not hosts and services.registry.models().get(name):
            stopped.append(name)
    if stopped:
        yield f"The worker that ran {', '.join(stopped)} has stopped. Waiting for another."


async def _custom_voices(context: RequestContext, check_audio: bool) -> Json:
    """The tenant's custom voices for the page, with those that are damaged."""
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


def _input_kinds(info: ModelInfo) -> list[str]:
    """The kinds of media that a model takes."""
    return ["audio"] if info.task in ("transcription", "duplex") else [*info.media]


def _defaults(registry: ModelRegistry) -> dict[str, str]:
    """The default model for each of the page's tabs."""
    speech = registry.name("", "speech")
    transcriber = registry.name("", "transcription")
    return {
        "speech": registry.parts(speech).get("speech", speech),
        "transcribe": registry.parts(transcriber).get("transcriber", transcriber),
        "chat": registry.name("", "chat"),
        "call": registry.name("", "realtime"),
    }


def _worker_load(id: str, lease: Lease, models: list[str]) -> Json:
    """A worker's device, and how busy each of its models is."""
    hosted = {name: lease.models[name] for name in models if name in lease.models}
    loads = [
        {"name": name, "jobs": each.jobs, "max_jobs": each.info.max_jobs, "state": each.state}
        for name, each in hosted.items()
    ]
    return {"id": id, "device": lease.device, "models": loads}


async def _queue_depths(services: Services, model: str) -> dict[str, int]:
    return {priority: len(await services.broker.waiting(queue_name(model, priority))) for priority in PRIORITIES}


HANDLERS = [page, page_file, overview, encode]
