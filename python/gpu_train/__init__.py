"""gpu-train's API on Towline. A program that was written for gpu-train runs unchanged."""

from gpu_train._control import GpuTrain, configure, gpu, reset_singleton, run
from gpu_train._logging import setup_logging
from gpu_train._record import JobRecord, JobStatus
from gpu_train._registry import Config, configure_from_dict
from gpu_train.errors import (
    ConfigurationError,
    GpuTrainError,
    JobNotFoundError,
    LaunchError,
    PriceCapExceededError,
    ProviderError,
    ProvisionError,
)

__all__ = [
    "Config",
    "ConfigurationError",
    "GpuTrain",
    "GpuTrainError",
    "JobNotFoundError",
    "JobRecord",
    "JobStatus",
    "LaunchError",
    "PriceCapExceededError",
    "ProviderError",
    "ProvisionError",
    "configure",
    "configure_from_dict",
    "gpu",
    "reset_singleton",
    "run",
    "setup_logging",
]
