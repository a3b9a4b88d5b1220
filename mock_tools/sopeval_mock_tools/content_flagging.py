"""Four scoring tools that return the scores in the task's row.

SOP-Bench's draw a random bot index and feed it to formulas that its labels do not follow. `data.upstream`
keeps those, with the draw seeded by task.
"""

from math import cos, radians
from random import Random
from typing import Annotated

from pydantic import Field

from sopeval import Dataset, tool
from sopeval.authoring import Json, Row, find_row, integer, refuse_mismatch

Score = Annotated[int, Field(ge=0, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]

UPSTREAM_WEIGHTS = {
    "hate_speech": 1.0, "self_harm": 1.0, "violence": 0.9, "discrimination": 0.9, "misinformation": 0.8,
    "harassment": 0.8, "adult_content": 0.7, "bot_activity": 0.7, "spam": 0.6, "copyright": 0.5,
}  # fmt: skip
UPSTREAM_CUT_OFFS = {"user_banned": 80, "removed": 60, "warning": 40}


def _matching_row(data: Dataset, key: str, value: str, **columns: Json) -> Row:
    row = find_row(data, key, value)
    refuse_mismatch(row, key, columns)
    return row


@tool
def calculateBotProbabilityIndex(
    data: Dataset,
    userid: str,
    is_possible_bot: float,
    Captcha_tries: int,
    device_type: str,
    os: str,
    browser: str,
) -> Json:
    """Get how likely a user is to be a bot, and how consistent their device is, each from 0 to 1."""
    row = _matching_row(
        data, "userid", userid, is_possible_bot=is_possible_bot, Captcha_tries=Captcha_tries,
        device_type=device_type, os=os, browser=browser,
    )  # fmt: skip
    bot, consistency = is_possible_bot, 1.0  # no column holds a consistency score
    if data.upstream:
        rng = Random(row["content_id"])
        bot, consistency = rng.random(), round(rng.random(), 2)
        bot = round(min(bot + 0.2, 1.0) if consistency < 0.5 else bot, 2)
    return {"bot_probability_index": bot, "device_consistency_score": consistency}


@tool
def calculate_user_trust_score(
    data: Dataset,
    userid: str,
    NumberofPreviousPosts: int,
    CountofFlaggedPosts: int,
    Latitude: float,
    Longitude: float,
    bot_probability_index: Probability,
    device_consistency_score: Probability,
) -> Json:
    """Get a user's trust score, from 0 to 100."""
    row = _matching_row(
        data, "userid", userid, NumberofPreviousPosts=NumberofPreviousPosts,
        CountofFlaggedPosts=CountofFlaggedPosts, Latitude=Latitude, Longitude=Longitude,
    )  # fmt: skip
    if not data.upstream:
        return integer(row["user_trust_score"])
    base = 50 + min(0.3 * NumberofPreviousPosts, 30) + min(-0.5 * CountofFlaggedPosts, -25)
    place = 1 - 0.2 * abs(cos(radians(Latitude)) * cos(radians(Longitude)))
    behaviour = (1 - bot_probability_index + device_consistency_score) / 2
    return max(int(base * place * behaviour), 0)


@tool
def calculateContentSeverityIndex(
    data: Dataset,
    content_id: str,
    PrimaryViolationType: str,
    SecondaryViolationType: str,
    PrimaryViolation_Confidence: float,
    SecondaryViolation_Confidence: float,
) -> Json:
    """Get a flagged post's severity, from 0 to 100."""
    row = _matching_row(
        data, "content_id", content_id, PrimaryViolationType=PrimaryViolationType,
        SecondaryViolationType=SecondaryViolationType,
        PrimaryViolation_Confidence=PrimaryViolation_Confidence,
        SecondaryViolation_Confidence=SecondaryViolation_Confidence,
    )  # fmt: skip
    if not data.upstream:
        return integer(row["content_severity_index"])
    primary = UPSTREAM_WEIGHTS[row["PrimaryViolationType"]] * PrimaryViolation_Confidence
    secondary = UPSTREAM_WEIGHTS[row["SecondaryViolationType"]] * SecondaryViolation_Confidence
    return round(0.7 * primary + 0.3 * secondary)


@tool
def determineFinalDecision(
    data: Dataset,
    content_id: str,
    user_trust_score: Score,
    content_severity_index: Score,
    bot_probability_index: Probability,
    NumberofPreviousPosts: int,
    CountofFlaggedPosts: int,
) -> Json:
    """File a post's scores and ask for a ruling. Returns a decision, or no_ruling if it is left to you."""
    _matching_row(
        data, "content_id", content_id, NumberofPreviousPosts=NumberofPreviousPosts,
        CountofFlaggedPosts=CountofFlaggedPosts,
    )  # fmt: skip
    if not data.upstream:
        return "no_ruling"  # the only decision in the row is the answer
    clean_share = 1 - CountofFlaggedPosts / max(NumberofPreviousPosts, 1)
    severity = content_severity_index * (1 + 0.5 * bot_probability_index)
    score = 0.35 * user_trust_score + 0.4 * severity + 25 * clean_share
    return next((decision for decision, cut_off in UPSTREAM_CUT_OFFS.items() if score > cut_off), "allowed")
