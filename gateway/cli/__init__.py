"""The `omni-gateway` command. Each subcommand imports only what it needs, so that `api` never loads torch."""

import argparse
import asyncio
import os
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import NoReturn

from gateway import __version__
from gateway.cli.bench.options import add_options
from gateway.cli.configuration import load_config
from gateway.cli.process import new_event_loop, run_to_exit, set_up_process
from gateway.config import ASSISTANT, complete, with_on_demand
from gateway.config.catalogue import CATALOGUE
from gateway.config.presets import PRESETS
from gateway.errors import SetupError
from gateway.imports import without_garbage_collection
from gateway.text.table import format_table

_MODEL_HELP = "a name from `omni-gateway models`, a hub id, a folder or a GGUF file"


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = _parser().parse_args(argv)
    set_up_process()
    try:
        arguments.command(arguments)
    except SetupError as error:
        sys.exit(f"omni-gateway: {error}")
    except KeyboardInterrupt:
        os._exit(130)
    sys.exit(0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("omni-gateway", description="An OpenAI-compatible speech and multimodal server.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="run the API and its workers on this machine")
    api = commands.add_parser("api", help="run the API alone")
    worker = commands.add_parser("worker", help="run one worker")
    models = commands.add_parser("models", help="list the catalogue")
    pull = commands.add_parser("pull", help="download models")
    for command, function in ((serve, _serve), (api, _api), (worker, _worker), (models, _models), (pull, _pull)):
        command.set_defaults(command=function)
    doctor = commands.add_parser("doctor", help="check this machine; with --model, try that model's real weights")
    doctor.set_defaults(command=_doctor)
    bench = commands.add_parser("bench", help="load-test any OpenAI-compatible URL")
    bench.set_defaults(command=_bench)
    add_options(bench)
    # A worker starts this for each on-demand model. With no `help`, it is not listed.
    hold_model = commands.add_parser("hold-model")
    hold_model.set_defaults(command=_hold_model)
    hold_model.add_argument("device")
    # `serve` starts this for each API process after the first.
    more_api = commands.add_parser("more-api")
    more_api.set_defaults(command=_more_api)
    for name, kind in (("folder", Path), ("number", int), ("socket", int)):
        more_api.add_argument(name, type=kind)

    for command in (serve, api):
        command.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
        command.add_argument("--port", type=_port, default=8000, help="default: %(default)s; 0 picks a free one")
        command.add_argument("--allow-anonymous", action="store_true", help="listen beyond loopback with no API key")
    for command in (serve, api, worker, pull, doctor):
        config = os.environ.get("GATEWAY_CONFIG") or None
        command.add_argument("--config", type=Path, default=config, metavar="FILE", help="TOML; or GATEWAY_CONFIG")
    for command in (serve, api, worker, doctor):
        url = os.environ.get("GATEWAY_REDIS_URL") or None
        required = command in (api, worker) and not url
        command.add_argument("--redis", default=url, required=required, metavar="URL", help="or GATEWAY_REDIS_URL")
    for command in (api, doctor):
        url = os.environ.get("GATEWAY_VOICES_REDIS_URL") or None
        meaning = "for custom voices; or GATEWAY_VOICES_REDIS_URL; default: that of --redis"
        command.add_argument("--voices-redis", default=url, metavar="URL", help=meaning)
    for command in (serve, pull, doctor):
        command.add_argument(
            "--preset", choices=PRESETS, help="a set of models; default: starter, if no model is named"
        )
    for command in (serve, worker, pull, doctor):
        command.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    for command in (serve, worker, doctor):
        command.add_argument(
            "--model", nargs="+", action="extend", default=[], required=command is worker, metavar="M", help=_MODEL_HELP
        )
    for command in (serve, worker):
        command.add_argument(
            "--random-weights", choices=["tiny", "full"], help="download nothing; for tests and capacity planning"
        )
    serve.add_argument(
        "--data-dir",
        type=Path,
        default=os.environ.get("GATEWAY_DATA_DIR") or None,
        metavar="DIR",
        help="for custom voices; or GATEWAY_DATA_DIR; default: omni-gateway in $XDG_DATA_HOME or ~/.local/share",
    )
    meaning = "for more calls at once; each takes about 250 MB; default: 1"
    serve.add_argument("--api-processes", type=int, choices=range(1, 257), default=1, metavar="N", help=meaning)
    worker.add_argument("--tag", default="", help=argparse.SUPPRESS)
    worker.add_argument("--on-demand", action="append", default=[], help=argparse.SUPPRESS)
    worker.add_argument("--metrics-port", type=_port, metavar="P", help="serve Prometheus metrics on all addresses")
    pull.add_argument("model", nargs="*", metavar="M", help=f"{_MODEL_HELP}; by default, what `serve` would load")
    return parser


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _serve(arguments: argparse.Namespace) -> None:
    """`serve`: runs the API, a broker and the workers on this machine."""
    with without_garbage_collection():
        from gateway.cli.selection import select, survey_for
        from gateway.cli.supervisor import Supervisor
        from gateway.http.server import listen
        from gateway.workers.device import warn_if_unusable

    survey = survey_for(arguments)
    selection = select(arguments, survey)
    warn_if_unusable(survey)
    listener = listen(selection.config, arguments.host, arguments.port, allow_anonymous=arguments.allow_anonymous)
    supervisor, reload = Supervisor(arguments, survey, selection), asyncio.Event()
    run_to_exit(lambda drain: supervisor.run(listener, drain, reload), reload)


def _api(arguments: argparse.Namespace) -> None:
    """`api`: runs the API alone, on a shared Redis."""
    with without_garbage_collection():
        from gateway.broker.redis import RedisBroker
        from gateway.cli.listeners import LISTENERS
        from gateway.cli.reloading import reload_when_asked, reloadable
        from gateway.http.server import ApiServer, listen
        from gateway.pipelines.context import Services
        from gateway.routes import ROUTES
        from gateway.storage.backends import RedisVoiceStorage
        from gateway.storage.migration import separate_stores
        from gateway.tasks import beside

    config = complete(load_config(arguments.config))
    listener = listen(config, arguments.host, arguments.port, allow_anonymous=arguments.allow_anonymous)

    async def run(drain: asyncio.Event) -> None:
        broker = RedisBroker(arguments.redis)
        voices = RedisBroker(arguments.voices_redis) if arguments.voices_redis else broker
        services = Services(config, broker, RedisVoiceStorage(voices))
        api = ApiServer(services, ROUTES, listener, LISTENERS)

        async def reconfigure() -> None:
            changed = complete(await asyncio.to_thread(load_config, arguments.config))
            api.reconfigure(reloadable(changed, api.services.config))

        async with beside(reload_when_asked(reload, reconfigure), separate_stores(broker, voices)):
            await api.run(drain)

    reload = asyncio.Event()
    run_to_exit(run, reload)


def _more_api(arguments: argparse.Namespace) -> None:
    """`more-api`: runs one of the further API processes of `serve --api-processes`."""
    import socket

    from gateway.cli.more_apis import follow

    listener, url = socket.socket(fileno=arguments.socket), os.environ["GATEWAY_REDIS_URL"]
    run_to_exit(lambda _: follow(arguments.folder, arguments.number, listener, url))


def _worker(arguments: argparse.Namespace) -> None:
    """`worker`: runs one worker, on a shared Redis."""
    with without_garbage_collection():
        from gateway.broker.redis import RedisBroker
        from gateway.workers.launch import run_worker

    config = reduce(with_on_demand, arguments.on_demand, load_config(arguments.config))

    async def run(drain: asyncio.Event) -> None:
        await run_worker(
            RedisBroker(arguments.redis),
            config,
            arguments.model,
            drain,
            device=arguments.device,
            random_weights=arguments.random_weights,
            metrics_port=arguments.metrics_port,
            tag=arguments.tag,
        )

    run_to_exit(run)


def _hold_model(arguments: argparse.Namespace) -> None:
    """`hold-model`: runs the process that holds one on-demand model for a worker."""
    from gateway.workers.model_process import hold_model

    hold_model(arguments.device)


def _models(arguments: argparse.Namespace) -> None:
    """`models`: prints the catalogue."""
    rows = [("NAME", "SERVES", "SOURCE", "LICENCE")]
    rows += [(name, entry.serves, entry.source, entry.licence) for name, entry in CATALOGUE.items()]
    rows.append(("assistant", "chat and calls", "a cascade of the models that are served", ""))
    print(format_table(rows))


def _pull(arguments: argparse.Namespace) -> None:
    """`pull`: downloads models."""
    from gateway.cli.selection import select, survey_for
    from gateway.media.smart_turn import locate_model
    from gateway.workers.loader import model_loaders

    config = load_config(arguments.config)
    names = arguments.model
    if arguments.preset or names in ([], [ASSISTANT]):
        names = select(arguments, survey_for(arguments)).config.serve
    for loader in model_loaders(names, config):
        loader.download()
        print(f"{loader.name} is ready to serve.")
    try:
        locate_model()
    except Exception as error:  # The HTTP client's errors have no base in common with the hub's.
        print(f"Smart Turn could not be downloaded ({type(error).__name__}), so semantic_vad will go by words alone.")


def _doctor(arguments: argparse.Namespace) -> None:
    from gateway.cli.doctor import run_doctor

    if not run_doctor(arguments):
        sys.exit(1)


def _bench(arguments: argparse.Namespace) -> None:
    from gateway.cli.bench.command import run_bench

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        results = runner.run(run_bench(arguments))
    if not arguments.search and any(result.errors for result in results):
        sys.exit(1)
