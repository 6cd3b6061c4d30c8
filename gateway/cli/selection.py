"""From the arguments of `serve`, `pull` or `doctor` to the models that are served, and their devices."""

import argparse
from dataclasses import dataclass

from gateway.cli.configuration import load_config
from gateway.config import Config, complete, with_fallbacks_served
from gateway.config.catalogue import STARTER
from gateway.config.presets import best_preset, preset_models
from gateway.engine.memory import free_bytes
from gateway.workers.device import gpu_index, resolve_device
from gateway.workers.gpus import GpuSurvey, survey_gpus_in_subprocess
from gateway.workers.loader import ModelLoader, by_device, model_loaders


@dataclass(frozen=True)
class Selection:
    """What a command will serve: the completed configuration, and each worker's models."""

    config: Config
    workers: list[tuple[str, list[ModelLoader]]]
    """The device and the models of each."""
    best_preset: str


def survey_for(arguments: argparse.Namespace) -> GpuSurvey:
    """Finds the GPUs, unless the arguments and the configuration put no model on one."""
    tables = load_config(arguments.config).models.values()
    on_cpu = arguments.device == "cpu" and all(table.get("device", "cpu") == "cpu" for table in tables)
    return GpuSurvey() if on_cpu else survey_gpus_in_subprocess()


def select(arguments: argparse.Namespace, survey: GpuSurvey) -> Selection:
    """Works out the models to serve, and their devices, from the arguments and the configuration."""
    device = resolve_device(arguments.device, survey)
    card_bytes = 0 if device == "cpu" else survey.gpus[gpu_index(device)].total_bytes
    preset = preset_models(arguments.preset, card_bytes) if arguments.preset else None
    config = complete(load_config(arguments.config), arguments.model, preset, STARTER)
    config = with_fallbacks_served(config)
    workers = by_device(model_loaders(config.serve, config), device, survey)
    return Selection(config, workers, best_preset(card_bytes, free_bytes("cpu")))
