from collections.abc import Iterator

from sopeval import Facts, Rules
from sopeval.authoring import values_equal

URBAN_SCENES = (
    "bus terminal", "cityscape", "crowded high-rise district", "dense street", "downtown square",
    "mixed use street", "riverfront", "union station", "university district",
)  # fmt: skip
DAYLIGHT = ("clear", "golden hour", "visible horizon")
FRONT_POSITIONS = ("camera beside HUD", "dash", "driver seat", "passenger seat near driver")

rules = Rules()


def _is(facts: Facts, name: str, *allowed: str) -> bool:
    return any(values_equal(facts[name], value) for value in allowed)


def _meets_specs(facts: Facts) -> bool:
    return (
        _is(facts, "format", "HEVC", "H.264")
        and facts.number("resolution_width") >= 1920
        and facts.number("resolution_height") >= 1080
        and 24 <= facts.number("frame_rate") <= 60
        and facts.number("bit_depth") in (8, 10)
        and facts.number("channel_count") >= 3
    )


@rules.output
def footage_ok(facts: Facts) -> bool:
    return (
        _meets_specs(facts)
        and _is(facts, "scene_type", *URBAN_SCENES)
        and _is(facts, "lighting_conditions", *DAYLIGHT)
        and _is(facts, "camera_position", *FRONT_POSITIONS)
    )


@rules.output
def lidar_ok(facts: Facts) -> bool:
    return (
        str(facts["lidar_point_cloud_path"]).lower().endswith(".pcd")
        and -1 <= facts.number("time_offset") <= 1
        and 1 <= facts.number("object_distance") <= 150
        and facts.yes("camera_intrinsics_available")
        and facts.yes("lidar_transform_available")
    )


@rules.output
def detection_ok(facts: Facts) -> bool:
    return (
        facts.number("confidence_threshold_object_detection") > 0.85
        and _is(facts, "predicted_object", facts["ground_truth_object"])
        and facts.yes("tracking_enabled")
        and _is(facts, "output_format_object_detection", "json")
    )


@rules.output
def segmentation_ok(facts: Facts) -> bool:
    return (
        _is(facts, "segmentation_type", "instance")
        and facts.number("predicted_iou") >= 0.75
        and facts.yes("temporal_smoothing")
        and _is(facts, "output_format_segmentation", "binary")
    )


@rules.output
def quality_ok(facts: Facts) -> bool:
    return facts.number("spatial_accuracy_score") >= 0.85 and facts.number("temporal_consistency_score") > 0.8


@rules.output
def final_status(facts: Facts) -> bool:
    return facts.number("min_reviewers") >= 2 and facts.number("inter_annotator_score") >= 0.75


@rules.added
def added_rules(facts: Facts) -> Iterator[str]:
    """The original lists no urban scenes, daylight or front positions, and fails no kind of mask."""
    if facts.get("final_status") or (_meets_specs(facts) and not facts["footage_ok"]):
        yield "word_lists"
    usual_masks = Facts({**facts, "segmentation_type": "instance", "output_format_segmentation": "binary"})
    if facts.get("segmentation_ok") is False and segmentation_ok(usual_masks):
        yield "masks_are_instance_and_binary"
