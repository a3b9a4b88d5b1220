"""Each task's severity is drawn from its label's band. Every input is drawn apart from the label."""

from collections.abc import Iterator
from random import Random

from sopeval.authoring import deck, serials

BANDS = {"allowed": (0, 34), "warning": (35, 70), "removed": (71, 84), "user_banned": (85, 100)}
VIOLATIONS = [
    "adult_content", "bot_activity", "copyright", "discrimination", "harassment", "hate_speech",
    "misinformation", "self_harm", "spam", "violence",
]  # fmt: skip
DEVICES = [
    ("mobile", "Android", "Firefox"),
    ("mobile", "iOS", "Safari"),
    ("tablet", "Android", "Chrome"),
    ("desktop", "Windows", "Edge"),
]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    for label, serial in zip(deck(rng, BANDS), serials(rng, 9), strict=False):
        lowest, highest = BANDS[label]
        primary, secondary = rng.sample(VIOLATIONS, 2)
        device_type, system, browser = rng.choice(DEVICES)
        posts = rng.randint(0, 120)
        yield {
            "content_id": f"C{serial}",
            "userid": f"u{serial[::-1]}",
            "flagid": f"f{rng.randrange(10**6):06d}",
            "Latitude": round(rng.uniform(-55, 65), 4),
            "Longitude": round(rng.uniform(-180, 180), 4),
            "device_type": device_type,
            "os": system,
            "browser": browser,
            "PrimaryViolationType": primary,
            "SecondaryViolationType": secondary,
            "PrimaryViolation_Confidence": rng.randint(20, 99),
            "SecondaryViolation_Confidence": rng.randint(10, 90),
            "NumberofPreviousPosts": posts,
            "CountofFlaggedPosts": rng.randint(0, posts // 2),
            "is_possible_bot": round(rng.random(), 2),
            "Captcha_tries": rng.randint(0, 5),
            "user_trust_score": rng.randint(0, 100),
            "content_severity_index": rng.choice([lowest, highest, rng.randint(lowest, highest)]),
            "final_decision": label,
        }
