"""What the runner needs of a plan, whatever its trials are."""

from collections.abc import Iterator, Mapping, Sequence

from sopeval.models.base import Model, ModelSettings
from sopeval.models.registry import make_model
from sopeval.records import Transcript, Trial, TrialKey
from sopeval.store.manifest import Manifest


class Work:
    """A set of trials. It is pickled once for each Dask worker, and then a trial travels as its key alone."""

    @property
    def models(self) -> Sequence[ModelSettings]:
        """The models under test. The `model` of each key is the `label` of one of them."""
        raise NotImplementedError

    @property
    def helpers(self) -> Sequence[ModelSettings]:
        """Other models that the trials call."""
        return ()

    def keys(self, model: str) -> Iterator[TrialKey]:
        """The model's trials, in the order in which to start them."""
        raise NotImplementedError

    async def run(self, key: TrialKey, models: Mapping[str, Model]) -> tuple[Trial, Transcript]:
        """Run one trial, given the models by label. Raise ModelUnusable; record other failures as `error`."""
        raise NotImplementedError

    async def rehearse(self, domain: str, mode: str) -> list[tuple[float, float]]:
        """The input and output tokens of some such trials by a scripted executor, for `--dry-run`."""
        raise NotImplementedError

    def manifest(self) -> Manifest:
        raise NotImplementedError

    def describe(self) -> list[str]:
        """Lines that tell the user what is about to run."""
        return []

    def make_model(self, settings: ModelSettings) -> Model:
        return make_model(settings)

    @property
    def calls_tools(self) -> bool:
        """Whether a large batch should first check that each model can call a tool."""
        return False
