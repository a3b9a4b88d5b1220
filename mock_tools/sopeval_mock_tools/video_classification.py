"""Lookups by video id, and stubs."""

from sopeval.authoring import decimal, integer, lookup, text
from sopeval_mock_tools.stubs import stub

KEY = "video_id"
DETAILS = [
    KEY, "format", "resolution", "region", "video_language", "uploader_id", "uploader_history",
    "upload_timestamp", "metadata_tags",
]  # fmt: skip

LOOKUPS = [
    lookup(
        "validateVideo",
        "Get a video's format, resolution, language, region and upload details.",
        key=KEY,
        matching={"video_path": str},
        returns={**dict.fromkeys(DETAILS, text), "duration_seconds": integer, "frame_rate": decimal},
    ),
    lookup(
        "assignReviewer",
        "Assign a video to a reviewer for its language and region.",
        key=KEY,
        matching={"video_language": str, "region": str},
        returns=dict.fromkeys([KEY, "initial_reviewer_id"], text),
        writes=True,
    ),
    lookup(
        "getReview",
        "Get the categories that the reviewer detected, with a confidence for each.",
        key=KEY,
        matching={"initial_reviewer_id": str},
        returns=dict.fromkeys([KEY, "initial_reviewer_id", "detected_categories", "confidence_scores"], text),
    ),
    lookup(
        "submitContentModeration",
        "Send a reviewed video to a moderator.",
        key=KEY,
        matching={"initial_reviewer_id": str},
        returns=dict.fromkeys([KEY, "moderator_id"], text),
        writes=True,
    ),
    lookup(
        "implementModeration",
        "Have the moderator examine a video, and get their notes.",
        key=KEY,
        matching={"moderator_id": str},
        returns=dict.fromkeys([KEY, "moderation_notes"], text),
    ),
]

STUBS = [
    stub("detectHateSpeech", "Scan a transcript for hate speech.", video_id=str, transcript=str),
    stub("assessAgeRating", "Rate a video's audience age.", video_id=str, content_flags=list[str]),
    stub("detectExplicitContent", "Scan a video for explicit scenes.", video_id=str),
    stub("generateContentWarnings", "Draft viewer warnings.", video_id=str, detected_issues=list[str]),
    stub("checkUserHistory", "Look up an uploader's past conduct.", uploader_id=str),
]
