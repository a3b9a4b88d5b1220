"""Pick the adapter for a model's name. Each adapter's library is imported only when it is picked."""

from collections.abc import Sequence

from sopeval.domain.model import Domain
from sopeval.errors import UsageError
from sopeval.models.base import LOCAL_PREFIX, REFERENCE, Model, ModelSettings, Prices


def make_model(settings: ModelSettings, domains: Sequence[Domain] = ()) -> Model:
    if settings.base_url is not None:
        from sopeval.models.endpoint import EndpointModel

        return EndpointModel(settings)
    if settings.name == REFERENCE:
        from sopeval.models.reference import ReferenceModel

        return ReferenceModel({domain.sop.name: domain.rules for domain in domains})
    if settings.name.startswith(LOCAL_PREFIX):
        from sopeval.models.local import LocalModel

        return LocalModel(settings)
    if "/" in settings.name:
        from sopeval.models.provider import ProviderModel

        return ProviderModel(settings)
    raise UsageError(
        f"Unknown model {settings.name!r}. Use provider/name, local/<hub id or folder> or {REFERENCE}, "
        "or add --base-url to send the name to an OpenAI-compatible endpoint."
    )


def known_prices(settings: ModelSettings) -> Prices | None:
    """The prices that are known before any request. This needs no key."""
    name = settings.name
    if settings.prices or settings.base_url or name.startswith(LOCAL_PREFIX) or "/" not in name:
        return settings.prices
    from sopeval.models.provider import list_prices

    return list_prices(name)
