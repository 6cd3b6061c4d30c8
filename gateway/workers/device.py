"""The device that a worker drives. torch is imported only where there is an NVIDIA driver."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

from gateway.errors import SetupError
from gateway.threads import FairThreadPool
from gateway.workers.gpus import GpuSurvey, survey_gpus, survey_gpus_apart

logger = logging.getLogger(__name__)


def gpu_index(wanted: str) -> int:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", wanted):
        raise SetupError(f"The device {wanted!r} is not one of auto, cpu, cuda and cuda:N.")
    return int(wanted.partition(":")[2] or 0)


def resolve_device(wanted: str, survey: GpuSurvey) -> str:
    """Either "cpu" or "cuda:N", so that each device has one name."""
    index = gpu_index(wanted)
    if wanted.startswith("cuda") and index >= len(survey.gpus):
        message = f"The device {wanted!r} was asked for, but torch sees {len(survey.gpus)} GPUs. {survey.problem or ''}"
        raise SetupError(message.strip())
    return f"cuda:{index}" if survey.gpus and wanted != "cpu" else "cpu"


def warn_if_unusable(survey: GpuSurvey) -> None:
    if survey.problem:
        logger.warning("The GPU cannot be used, so models run on the CPU. %s", survey.problem)


class Device:
    def __init__(self, wanted: str, *, used_here: bool = True) -> None:
        """`wanted` is "auto", "cpu", "cuda" or "cuda:N". Unless it is `used_here`, this process holds none of it."""
        survey = GpuSurvey()
        if wanted != "cpu":
            survey = survey_gpus(gpu_index(wanted)) if used_here else survey_gpus_apart()
        self.name = resolve_device(wanted, survey)
        self.uses_gpu = used_here and self.name != "cpu"
        warn_if_unusable(survey)
        self._select()

    def threads(self, count: int, purpose: str) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(count, purpose, initializer=self._select)

    def fair_threads(self, per_owner: int, purpose: str) -> FairThreadPool:
        return FairThreadPool(per_owner, purpose, self._select)

    def check(self) -> None:
        """Raises if an error has left the GPU unusable for this process, which must then end. Frees cached memory."""
        if self.uses_gpu:
            import torch

            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def gpu_memory_bytes(self) -> tuple[int, int] | None:
        """How much is used and how much there is, over the whole card, which other workers may share."""
        if not self.uses_gpu:
            return None
        import torch

        free, total = torch.cuda.mem_get_info(self.name)
        return total - free, total

    def _select(self) -> None:
        """Each thread has its own current GPU, on which Triton launches kernels."""
        if self.uses_gpu:
            import torch

            torch.cuda.set_device(self.name)
