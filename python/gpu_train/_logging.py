"""The library is silent until `setup_logging` is called."""

import logging
import os

from gpu_train.errors import ConfigurationError

logger = logging.getLogger("gpu_train")
logger.addHandler(logging.NullHandler())
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))


def setup_logging(level: int | str | None = None) -> None:
    """Logs to stderr, from this level, or GPU_TRAIN_LOG_LEVEL, or INFO."""
    level = level or os.environ.get("GPU_TRAIN_LOG_LEVEL") or "INFO"
    for own in (logger, logging.getLogger("towline")):
        try:
            own.setLevel(level.strip().upper() if isinstance(level, str) else level)
        except ValueError:
            raise ConfigurationError(f"{level!r} is no log level; use DEBUG, INFO, WARNING or ERROR") from None
        own.addHandler(_handler)
