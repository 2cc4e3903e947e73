"""gpu-train's exceptions."""


class GpuTrainError(Exception):
    def __init__(self, message: str = "", provider: str | None = None) -> None:
        super().__init__(message)
        self.provider = provider

    def __str__(self) -> str:
        return super().__str__() + (f" (provider: {self.provider})" if self.provider else "")


class ConfigurationError(GpuTrainError):
    """`configure()` is missing or repeated, or the registry or a reference in it is wrong."""


class ProviderError(GpuTrainError):
    """A call to the provider failed."""


class ProvisionError(ProviderError):
    """No machine was to be had."""


class PriceCapExceededError(ProvisionError):
    """The cheapest machine that fits costs more than `price_cap`. Nothing was rented."""

    def __init__(self, message: str = "", provider: str | None = None, price: float = 0, cap: float = 0) -> None:
        super().__init__(message, provider)
        self.price, self.cap = price, cap


class LaunchError(ProviderError):
    """The command did not start."""


class JobNotFoundError(GpuTrainError):
    """There is no job of that id."""
