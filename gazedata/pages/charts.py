"""matplotlib figures in one style, drawn without pyplot."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLORS = ("#2563b0", "#e07b1a", "#2a9d6f", "#c2417a", "#7a5cc2", "#2aa5bd", "#8c6239", "#6b7480")
"""The colours that a chart's series take, in order."""

_INK, _MUTED, _RULE = "#1c2430", "#5b6675", "#dde2e8"
_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": _MUTED,
    "axes.grid": True,
    "axes.labelcolor": _MUTED,
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "axes.titleweight": "bold",
    "font.size": 9.5,
    "grid.color": _RULE,
    "grid.linewidth": 0.6,
    "image.cmap": "viridis",
    "legend.frameon": False,
    "svg.hashsalt": "gazekit",  # The same figure gives the same bytes.
    "text.color": _INK,
    "text.parse_math": False,  # A subject may be named $x$.
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
}
# Publishers refuse the Type 3 fonts that matplotlib embeds by default.
_PAPER_STYLE = {"font.size": 7, "pdf.fonttype": 42, "lines.linewidth": 1.1}
COLUMN_WIDTH_IN = 3.3
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class Chart:
    """`draw` fills an empty figure. It is called late, while the shared style holds."""

    draw: Callable[["Figure"], object]
    caption: str
    size_in: tuple[float, float] = (10.0, 3.6)
    """Width and height. Ten inches fill the page."""
    name: str = ""
    column_height_in: float = 2.4
    """For a figure that is also saved as a file, as wide as a paper's column."""

    def to_svg(self) -> bytes:
        return self._render("svg", self.size_in, {}, dpi=200, metadata=_NO_METADATA)

    def to_files(self) -> dict[str, bytes]:
        """By suffix. A PDF has no date, so the same figure gives the same bytes."""
        size_in, undated = (COLUMN_WIDTH_IN, self.column_height_in), {"CreationDate": None}
        return {
            ".pdf": self._render("pdf", size_in, _PAPER_STYLE, dpi=300, metadata=undated),
            ".png": self._render("png", size_in, _PAPER_STYLE, dpi=300),
        }

    def _render(
        self, kind: str, size_in: tuple[float, float], changes: dict[str, Any], **options: Any
    ) -> bytes:
        from matplotlib import style
        from matplotlib.figure import Figure

        file = io.BytesIO()
        with style.context(["default", _STYLE, changes]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = Figure(size_in, layout="constrained")
            self.draw(figure)
            _spell_out_log_ticks(figure)
            figure.savefig(file, format=kind, **options)
        return file.getvalue()


def _spell_out_log_ticks(figure: "Figure") -> None:
    """A log axis writes its ticks in mathtext, which is off."""
    from matplotlib.ticker import LogFormatter

    class Plain(LogFormatter):
        def __call__(self, x: float, pos: int | None = None) -> str:
            return super().__call__(x, pos) and f"{x:,g}"

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatter):
            axis.set_major_formatter(Plain())
        if isinstance(axis.get_minor_formatter(), LogFormatter):
            axis.set_minor_formatter(Plain())
