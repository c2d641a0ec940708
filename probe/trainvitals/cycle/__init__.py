"""The step cycle: which step is running, what it has gathered, and when that is sent."""
