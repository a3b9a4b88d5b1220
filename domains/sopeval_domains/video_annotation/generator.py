"""Each task is a sound video, often at a limit. A failing one gets a single fault, at each gate in turn."""

from collections.abc import Iterator
from random import Random

from sopeval.authoring import deck, serials

# For each gate, each column's passing values and failing values.
GATES: list[dict[str, tuple[list[object], list[object]]]] = [
    {
        "format": (["HEVC", "H.264"], ["VP9", "mp4"]),
        "resolution_width": ([1920, 2560, 3840], [1919, 1280]),
        "resolution_height": ([1080, 1440, 2160], [1079, 720]),
        "frame_rate": ([24.0, 29.97, 50.0, 60.0], [23.9, 60.1]),
        "bit_depth": ([8, 10], [7, 9, 11]),
        "channel_count": ([3, 4], [2]),
        "scene_type": (
            [
                "bus terminal", "cityscape", "Crowded high-rise district", "dense street", "downtown square",
                "mixed use street", "riverfront", "union station", "university district",
            ],
            ["farm track", "mountain pass"],
        ),
        "lighting_conditions": (["clear", "Golden Hour", "visible horizon"], ["headlights only", "dusk"]),
        "camera_position": (
            ["camera beside HUD", "dash", "driver seat", "passenger seat near driver"],
            ["rear bumper", "wing mirror"],
        ),
    },
    {
        "lidar_extension": (["pcd"], ["las", "ply"]),
        "time_offset": ([-1.0, -0.34, 0.0, 0.57, 1.0], [-1.01, 1.01]),
        "object_distance": ([1, 18, 64, 112, 150], [0, 151]),
        "camera_intrinsics_available": ([True], [False]),
        "lidar_transform_available": ([True], [False]),
    },
    {
        "confidence_threshold_object_detection": ([0.851, 0.9, 0.97], [0.85, 0.62]),
        "prediction": (["right"], ["wrong", "missing"]),
        "tracking_enabled": ([True], [False]),
        "output_format_object_detection": (["json"], ["xml", "csv"]),
    },
    {
        "segmentation_type": (["instance"], ["semantic", "panoptic"]),
        "predicted_iou": ([0.75, 0.8137, 0.9462], [0.749, 0.5318]),
        "temporal_smoothing": ([True], [False]),
        "output_format_segmentation": (["binary"], ["polygons"]),
    },
    {
        "spatial_accuracy_score": ([0.85, 0.91, 0.98], [0.849, 0.7]),
        "temporal_consistency_score": ([0.801, 0.88, 0.96], [0.8, 0.65]),
    },
    {
        "min_reviewers": ([2, 3, 4], [1]),
        "inter_annotator_score": ([0.75, 0.83, 0.95], [0.749, 0.58]),
    },
]  # fmt: skip
OBJECTS = ["buses", "cones", "crosswalks", "hydrants", "scooters", "traffic lights"]
WEATHER = ["sunny", "overcast", "light rain", "fog", "heavy snow"]


def generate(rng: Random) -> Iterator[dict[str, object]]:
    faults_by_gate = [
        deck(rng, [{column: value} for column, (_, failing) in gate.items() for value in failing])
        for gate in GATES
    ]
    gates = deck(rng, faults_by_gate)
    for passes, serial in zip(deck(rng, [True, False]), serials(rng, 6), strict=False):
        row = {column: rng.choice(passing) for gate in GATES for column, (passing, _) in gate.items()}
        if not passes:
            row |= next(next(gates))
        truth, other = rng.sample(OBJECTS, 2)
        predicted = {"right": truth, "wrong": other, "missing": None}[str(row.pop("prediction"))]
        stem, lidar_extension = f"/fleet/vid_{serial}", row.pop("lidar_extension")
        yield {
            "video_id": f"vid_{serial}",
            "video_path": f"{stem}/camera.mp4",
            **row,
            "weather": rng.choice(WEATHER),
            "lidar_point_cloud_path": f"{stem}/points.{lidar_extension}",
            "ground_truth_object": truth,
            "predicted_object": predicted,
            "object_detection_output_path": f"{stem}/objects.{row['output_format_object_detection']}",
            "segmentation_output_path": f"{stem}/masks.{row['output_format_segmentation']}",
            "final_status": passes,
        }
