"""LeRobot's remote inference protocol over Zenoh, for its own robot client."""
