"""Rendered faces in the raw layouts of real datasets.

They are the ground truth that the readers and the normalizer are tested against, so this
package shares no geometry with them.
"""

from .dataset import DATASETS, plan, synthesize
from .render import render

__all__ = ["DATASETS", "plan", "render", "synthesize"]
