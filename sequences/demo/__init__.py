"""A rendered town with exact poses, depth, a right camera and an IMU."""

from sequences.demo.flights import flight
from sequences.demo.paths import endless, loop, pose
from sequences.demo.sequence import DemoSequence, demo_camera

__all__ = ["DemoSequence", "demo_camera", "endless", "flight", "loop", "pose"]
