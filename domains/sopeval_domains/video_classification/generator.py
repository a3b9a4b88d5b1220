"""Each task is dealt a label, then a review that leads to it. Tags and history are noise."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from random import Random

from sopeval.authoring import deck, serials

OTHERS = ["Bullying", "Hate Speech", "Misinformation", "Illegal activities"]
# The detected categories, and whether the reviewer is sure of one. None marks a faulty file.
Review = tuple[list[str], bool]
REVIEWS: dict[str, list[Review | None]] = {
    "Allow": [([], False)],
    "Warning": [*(([name], False) for name in [*OTHERS, "Violence"]), (["Bullying", "Violence"], False)],
    "Age Restrict": [
        (["Nudity"], False), (["Hate Speech", "Nudity"], False), (["Violence"], True), (["Violence"], True),
    ],
    "Remove": [
        *(([name], True) for name in [*OTHERS, "Nudity"]),
        (["Violence", "Illegal activities"], True), (["Nudity", "Violence"], True), None, None, None, None,
    ],
}  # fmt: skip
FILE_FAULTS: list[dict[str, object]] = [
    {"format": None}, {"format": "AV1"}, {"format": "w m v"}, {"format": "H.263"},
    {"resolution": "1280x719"}, {"resolution": "854x480"}, {"resolution": "1920x540"},
]  # fmt: skip
FORMATS = ["mp4", "MP4", "M P4", "h264", "H.264", "h 264", "hevc", "HEVC"]
RESOLUTIONS = ["1280x720", "1280x720", "540x960", "1920x1080", "3840x2160"]
LOCALES = [("en", "IE"), ("es", "CL"), ("nl", "NL"), ("pl", "PL"), ("sw", "KE"), ("vi", "VN")]
HISTORIES = ["new account", "no strikes", "one earlier strike", "suspended last year", "verified partner"]
TAGS = ["cooking", "boxing", "nightlife", "elections", "travel", "stunts", "tutorial"]
NOTES = [
    None,
    "One continuous handheld shot, indoors. The flagged passage starts about a minute in.",
    "A montage with a voice-over. The flagged material recurs throughout.",
    "Filmed outdoors at dusk. Several people are in frame during the flagged passage.",
]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    reviews = {label: deck(rng, cases) for label, cases in REVIEWS.items()}
    faults = deck(rng, FILE_FAULTS)
    for label, serial in zip(deck(rng, REVIEWS), serials(rng, 6), strict=False):
        review = next(reviews[label])
        categories, sure = review or rng.choice([([], False), (["Nudity"], False), (["Violence"], True)])
        language, region = rng.choice(LOCALES)
        uploaded = datetime(2025, 1, 1) + timedelta(minutes=rng.randrange(500_000))
        yield {
            "video_id": f"vid_{serial}",
            "video_path": f"/uploads/vid_{serial}.mp4",
            "format": rng.choice(FORMATS),
            "resolution": rng.choice(RESOLUTIONS),
            **(next(faults) if review is None else {}),
            "duration_seconds": rng.randint(20, 3600),
            "frame_rate": rng.choice([24.0, 25.0, 29.97, 60.0]),
            "region": region,
            "video_language": language,
            "uploader_id": f"user_{rng.randrange(10**5):05d}",
            "uploader_history": rng.choice(HISTORIES),
            "upload_timestamp": f"{uploaded.isoformat()}Z",
            "metadata_tags": rng.sample(TAGS, 2),
            "initial_reviewer_id": f"rev_{rng.randrange(1000):03d}",
            "detected_categories": categories,
            "confidence_scores": _scores(rng, len(categories), sure),
            "moderator_id": f"mod_{rng.randrange(1000):03d}" if sure else None,
            "moderation_notes": rng.choice(NOTES) if sure else None,
            "final_decision": label,
        }


def _scores(rng: Random, count: int, sure: bool) -> list[float]:
    percents = [rng.choice([79, rng.randint(30, 78)]) for _ in range(count)]
    if sure:
        percents[rng.randrange(count)] = rng.choice([80, rng.randint(81, 99)])
    return [percent / 100 for percent in percents]
