"""Running the face finder's networks in LiteRT, which is twice as fast at them as OpenCV."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from ..common.workers import per_thread
from ..images import Image
from .weights import finder_files

_LOADING, _HAS_LOADED = threading.Lock(), threading.Event()


class Network:
    """One of the finder's files. Each thread that calls it gets its own copy, on one core."""

    def __init__(self, name: str, outputs: Sequence[str], darkest: float = 0) -> None:
        """It takes pixels that are scaled from `darkest` to 1."""
        self._content, self._outputs, self._darkest = finder_files(name)[name], outputs, darkest
        self._loaded = per_thread(self._load)
        self._loaded()

    def __call__(self, crop: Image) -> list[np.ndarray]:
        interpreter, pixels, outputs = self._loaded()
        scale = np.float32((1 - self._darkest) / 255)
        interpreter.set_tensor(pixels, crop[None] * scale + np.float32(self._darkest))
        interpreter.invoke()
        return [interpreter.get_tensor(index).squeeze() for index in outputs]

    def _load(self) -> tuple[Any, int, list[int]]:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=self._content, num_threads=1)
        # LiteRT announces itself on standard error, once in a process, and has no switch for that.
        with _LOADING, nullcontext() if _HAS_LOADED.is_set() else _silenced():
            interpreter.allocate_tensors()
            _HAS_LOADED.set()
        indices = {output["name"]: output["index"] for output in interpreter.get_output_details()}
        pixels = interpreter.get_input_details()[0]["index"]
        return interpreter, pixels, [indices[name] for name in self._outputs]


@contextmanager
def _silenced() -> Iterator[None]:
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
