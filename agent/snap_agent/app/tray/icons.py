"""Draws the tray icons. Each state has its own outline and symbol, so colour is redundant."""

from typing import NamedTuple

from PySide6.QtCore import QLineF, QPointF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPen

from snap_agent.app.tray.state import StateName

SIZE = 64  # pixels; the coordinates below are in this square
Point = tuple[int, int]


class IconDesign(NamedTuple):
    color: str
    outline: tuple[Point, ...]  # a polygon; empty for a circle
    strokes: tuple[tuple[int, int, int, int], ...]  # white lines, as (x1, y1, x2, y2)
    radius: int = 30  # of a circle


OCTAGON = (20, 3), (44, 3), (61, 20), (61, 44), (44, 61), (20, 61), (3, 44), (3, 20)
DESIGNS: dict[StateName, IconDesign] = {
    "idle": IconDesign("#5f6b7a", (), ((24, 32, 40, 32),), radius=22),
    "listening": IconDesign("#1565c0", (), ((18, 27, 18, 37), (32, 16, 32, 48), (46, 25, 46, 39))),
    "suspicious": IconDesign(
        "#b26a00",
        ((32, 1), (63, 32), (32, 63), (1, 32)),
        ((25, 22, 33, 17), (33, 17, 40, 25), (40, 25, 32, 34), (32, 47, 32, 47)),
    ),
    "alert": IconDesign(
        "#d50000", ((32, 2), (63, 60), (1, 60)), ((32, 22, 32, 38), (32, 51, 32, 51))
    ),
    "paused": IconDesign(
        "#5f6b7a", ((5, 5), (59, 5), (59, 59), (5, 59)), ((23, 19, 23, 45), (41, 19, 41, 45))
    ),
    "failing": IconDesign("#6a1b9a", OCTAGON, ((21, 21, 43, 43), (43, 21, 21, 43))),
}


def draw_icon(state: StateName) -> QImage:
    """Return the icon, whose white border keeps it visible on a dark panel."""
    design, image = DESIGNS[state], QImage(SIZE, SIZE, QImage.Format.Format_ARGB32)
    image.fill(Qt.GlobalColor.transparent)
    pen = QPen(QColor("white"), 2, c=Qt.PenCapStyle.RoundCap, j=Qt.PenJoinStyle.RoundJoin)
    with QPainter(image) as painter:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(pen)
        painter.setBrush(QColor(design.color))
        if design.outline:
            painter.drawPolygon([QPointF(*point) for point in design.outline])
        else:
            painter.drawEllipse(QPointF(SIZE / 2, SIZE / 2), design.radius, design.radius)
        pen.setWidth(8)
        painter.setPen(pen)
        for x1, y1, x2, y2 in design.strokes:
            painter.drawLine(QLineF(x1, y1, x2, y2 + 0.01))  # a line of zero length is not drawn
    return image
