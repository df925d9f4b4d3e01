"""Plumbing that knows nothing of gaze: errors, files, serialization, signals and workers."""
