"""Pick the adapter for a model's name. Each adapter's library is imported only when it is picked."""

from collections.abc import Sequence

from sopeval.domain.model import Domain
from sopeval.errors import UsageError
from sopeval.models.base import LOCAL_PREFIX, REFERENCE, Model, ModelSettings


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
