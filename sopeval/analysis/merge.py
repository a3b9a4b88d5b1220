"""Put several runs in one frame, so that no run's trial hides another's."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path

import pandas as pd

from sopeval.analysis.table import DOMAIN_MEAN, POOLED
from sopeval.records import TrialKey
from sopeval.store.manifest import Manifest
from sopeval.store.reader import TRIALS_FILE

_KEY = list(TrialKey._fields)
_MOST_NAMED = 4


def merged(frame: pd.DataFrame, manifests: Mapping[Path, Manifest], warnings: list[str]) -> pd.DataFrame:
    """`frame` has the rows of every source. In the result each key stands once, and they are in order."""
    frame = frame.sort_values([*_KEY, "source"])
    if frame.duplicated(_KEY).any():
        frame = _without_copies(frame, warnings)
    apart: set[tuple[str, str]] = set()
    for (one, first), (other, second) in combinations(manifests.items(), 2):
        changes = list(first.differences(second))
        if found := [*changes, *_lesser_changes(first, second)]:
            warnings.append(f"{one} and {other} differ: {some(found, '; ')}. Compare them with care.")
        if changes:
            apart |= _overlap(frame, [str(one / TRIALS_FILE), str(other / TRIALS_FILE)])
    if apart:
        frame = _kept_apart(frame, apart, warnings)
    if shared := int(frame.duplicated(_KEY).sum()):
        warnings.append(
            f"{shared:,} trials have the key of one in another run, and count as further repeats."
        )
        frame = frame.sort_values([*_KEY[:-1], "source", "repeat"])
        frame = frame.assign(repeat=frame.groupby(_KEY[:-1]).cumcount())
    return _with_free_domain_names(frame, warnings).sort_values(_KEY)


def some(items: list[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] if len(items) > _MOST_NAMED else []
    return separator.join([*items[:_MOST_NAMED], *more])


def _without_copies(frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    """Trials that agree to the microsecond are one trial, in a folder and in its copy."""
    copies = frame.duplicated([*_KEY, "latency_s", "status", "correct", "path"]) & (frame["latency_s"] > 0)
    if copies.any():
        warnings.append(f"{copies.sum():,} trials are copies of those in another run, and count once.")
    return frame[~copies]


def _lesser_changes(first: Manifest, second: Manifest) -> Iterator[str]:
    """Those that a resumed run may have too, and that do not keep two runs apart."""
    if first.version != second.version:
        yield f"they ran under sopeval {first.version} and {second.version}, whose prompts may differ"
    shared = sorted(first.domains.keys() & second.domains.keys())
    if names := [n for n in shared if first.domains[n].tasks_hash != second.domains[n].tasks_hash]:
        yield f"the task sets of {some(names)} are not the same"


def _overlap(frame: pd.DataFrame, sources: list[str]) -> set[tuple[str, str]]:
    """Each (model, source) where both sources have that model on one domain under one mode."""
    cells = frame[frame["source"].isin(sources)].drop_duplicates(["source", "model", "domain", "mode"])
    models = cells.loc[cells.duplicated(["model", "domain", "mode"]), "model"]
    return {(model, source) for model in models for source in sources}


def _kept_apart(frame: pd.DataFrame, apart: set[tuple[str, str]], warnings: list[str]) -> pd.DataFrame:
    """Trials of an SOP before and after a change are no repeats of each other."""
    folders = {source: Path(source).parent for _, source in apart}
    short = len({folder.name for folder in folders.values()} - {""}) == len(folders)
    names = {(m, s): f"{m} ({folders[s].name if short else folders[s]})" for m, s in apart}
    warnings.append(
        f"Runs that differ are not pooled. Each has its own rows: {some(sorted(names.values()))}."
    )
    owners = zip(frame["model"], frame["source"], strict=True)
    return frame.assign(model=[names.get(owner, owner[0]) for owner in owners])


def _with_free_domain_names(frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    taken = set(frame["domain"].unique())
    renamed = {name: f"{name} (domain)" for name in (POOLED, DOMAIN_MEAN) if name in taken}
    warnings += [
        f"Domain {old} is shown as {new}: {old} names a row over all domains." for old, new in renamed.items()
    ]
    return frame.assign(domain=frame["domain"].replace(renamed)) if renamed else frame
