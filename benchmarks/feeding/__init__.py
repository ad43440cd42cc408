"""From frames, and from a video file, to a model's input."""

from typing import Any

from . import resizing, video

TITLE = "feeding a model"


def measure(device: str, peers: bool) -> list[dict[str, Any]]:
    return [*resizing.measure(device, peers), *video.measure(device, peers)]
