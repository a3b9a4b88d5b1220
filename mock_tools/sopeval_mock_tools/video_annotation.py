"""Six lookups by video id, among twenty stubs."""

from sopeval.authoring import boolean, decimal, integer, lookup, text
from sopeval_mock_tools.stubs import stub

KEY = "video_id"
ANNOTATION = {
    "predicted_object": str,
    "predicted_iou": float,
    "segmentation_output_path": str,
    "object_detection_output_path": str,
}

LOOKUPS = [
    lookup(
        "validateVideoFormat",
        "Get a video's path, technical figures, scene, lighting and camera position.",
        key=KEY,
        returns={
            **dict.fromkeys([KEY, "video_path", "format"], text),
            **dict.fromkeys(["resolution_width", "resolution_height", "bit_depth", "channel_count"], integer),
            "frame_rate": decimal,
            **dict.fromkeys(["scene_type", "weather", "lighting_conditions", "camera_position"], text),
        },
    ),
    lookup(
        "validateLidarData",
        "Get a video's LiDAR point cloud, its offset in seconds, and the object's distance in whole metres.",
        key=KEY,
        matching={"video_path": str},
        returns={
            **dict.fromkeys([KEY, "lidar_point_cloud_path"], text),
            "time_offset": decimal,
            "object_distance": integer,
            **dict.fromkeys(["camera_intrinsics_available", "lidar_transform_available"], boolean),
        },
    ),
    lookup(
        "performObjectDetection",
        "Detect the object in a video, and get the ground truth with it.",
        key=KEY,
        matching={"video_path": str},
        returns={
            **dict.fromkeys([KEY, "ground_truth_object", "predicted_object"], text),
            "confidence_threshold_object_detection": decimal,
            "tracking_enabled": boolean,
            **dict.fromkeys(["object_detection_output_path", "output_format_object_detection"], text),
        },
    ),
    lookup(
        "executeSegmentation",
        "Make masks for a detected object.",
        key=KEY,
        matching=dict.fromkeys(
            ["predicted_object", "object_detection_output_path", "output_format_object_detection"], str
        ),
        returns={
            **dict.fromkeys([KEY, "segmentation_type"], text),
            "temporal_smoothing": boolean,
            "predicted_iou": decimal,
            **dict.fromkeys(["segmentation_output_path", "output_format_segmentation"], text),
        },
    ),
    lookup(
        "runAutomatedQC",
        "Score an annotation's temporal consistency and spatial accuracy. Pass predicted_iou unrounded.",
        key=KEY,
        matching={"video_path": str, **ANNOTATION},
        returns={KEY: text, "temporal_consistency_score": decimal, "spatial_accuracy_score": decimal},
    ),
    lookup(
        "performHumanValidation",
        "Get how many people reviewed an annotation, and their agreement. Pass predicted_iou unrounded.",
        key=KEY,
        matching=ANNOTATION,
        returns={KEY: text, "inter_annotator_score": decimal, "min_reviewers": integer},
    ),
]

STUBS = [
    stub(name, description, video_id=str, **arguments)
    for name, description, arguments in (
        ("calibrateCameraSensors", "Calibrate the camera for its mount.", {"camera_position": str}),
        ("synchronizeLidarTimestamp", "Align the LiDAR and video clocks.", {"time_offset": float}),
        ("generateDepthMap", "Build a depth map from a point cloud.", {"lidar_point_cloud_path": str}),
        ("validateWeatherConditions", "Check the weather in a video.", {"weather": str}),
        ("optimizeFrameRate", "Resample a video's frames.", {"frame_rate": float}),
        ("enhanceLowLightFootage", "Brighten dim footage.", {"lighting_conditions": str}),
        ("trackObjectMotion", "Follow an object across frames.", {"predicted_object": str}),
        ("validateCameraIntrinsics", "Check the lens parameters.", {"camera_intrinsics_available": bool}),
        ("processNightTimeFootage", "Denoise footage shot at night.", {"lighting_conditions": str}),
        ("analyzeCameraStability", "Measure camera shake.", {"camera_position": str}),
        ("validateSceneContext", "Check the kind of scene.", {"scene_type": str}),
        ("adjustBitDepth", "Convert a video's bit depth.", {"bit_depth": int}),
        ("validateChannelCount", "Check the colour channels.", {"channel_count": int}),
        ("processHighResolution", "Tile large frames.", {"resolution_width": int, "resolution_height": int}),
        ("validateOutputFormat", "Check the detection format.", {"output_format_object_detection": str}),
        ("checkProcessingStatus", "Get a video's place in the pipeline.", {}),
        ("validateTemporalConsistency", "Check a consistency score.", {"temporal_consistency_score": float}),
        ("checkSpatialAccuracy", "Check an accuracy score.", {"spatial_accuracy_score": float}),
        ("validateAnnotatorScores", "Check the reviewers' agreement.", {"inter_annotator_score": float}),
        ("optimizeTrackingSettings", "Tune the object tracker.", {"tracking_enabled": bool}),
    )
]
