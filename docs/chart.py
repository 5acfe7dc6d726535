#!/usr/bin/env python3
"""Draws the benchmark as an SVG: libmla's time and the floor, as shares of the peer's time.

mla bench --peers docs/peers.csv --csv > results.csv
docs/chart.py results.csv > docs/speed.svg
"""

import argparse
import csv
import math
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

WIDTH = 760
LEFT = 150  # of the bars
RIGHT = 640
TOP = 74
ROW = 18
GROUP_GAP = 10
BAR = 14
AXIS_END = 1.2

INK = "#1f2328"
FAINT = "#59636e"
OURS = "#2f6fd0"
PEER = "#c8570f"
GRID = "#e3e6ea"


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    peer: float
    floor: float | None


def read_table(path: Path, columns: set[str]) -> list[dict[str, str]]:
    raw = path.read_bytes()
    is_utf16 = raw[:2] in (b"\xff\xfe", b"\xfe\xff")
    lines = raw.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    reader = csv.DictReader(lines, restval="")
    if missing := columns - set(reader.fieldnames or ()):
        raise ValueError(f"{path} lacks the columns {', '.join(sorted(missing))}")
    return [record for record in reader if record["name"].strip()]


def time_of(record: dict[str, str], column: str) -> float:
    try:
        value = float(record[column])
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"{record['name']}: {column} is '{record[column]}', not a positive time")
    return value


def read_rows(results: Path, peers: Path) -> tuple[str, list[Row]]:
    """Returns the device, and its workloads that have a peer."""
    records = read_table(results, {"name", "device", "time_us", "peer_us"})
    devices = {record["device"] for record in records}
    if len(devices) != 1:
        raise ValueError(f"{results} must have the times of one device, not {len(devices)}")
    device = devices.pop()
    floors = {
        record["name"]: time_of(record, "floor_us") if record["floor_us"] else None
        for record in read_table(peers, {"name", "gpu", "floor_us"})
        if record["gpu"] in device
    }
    rows = [
        Row(name, time_of(record, "time_us"), time_of(record, "peer_us"), floors[name])
        for record in records
        if (name := record["name"]) in floors
    ]
    if not rows:
        raise ValueError(f"{peers} has none of these workloads for {device}")
    return device, rows


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = INK) -> str:
    return (
        f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
    )


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def x_of(share: float) -> float:
    return LEFT + (RIGHT - LEFT) * min(share / AXIS_END, 1)


def draw_row(row: Row, y: int) -> list[str]:
    baseline = y + BAR - 3
    end = x_of(row.ours / row.peer)
    is_cut = row.ours / row.peer > AXIS_END
    return [
        text(LEFT - 10, baseline, row.name, "end"),
        box(LEFT, y, end - LEFT, BAR, OURS),
        *(
            [text(end - 4, baseline, f"{row.ours / row.peer:.0%}", "end", "white")]
            if is_cut
            else []
        ),
        *([box(x_of(row.floor / row.peer) - 1, y - 2, 2, BAR + 4, INK)] if row.floor else []),
        text(RIGHT + 52, baseline, f"{row.ours:,.1f}", "end", FAINT),
        text(WIDTH - 16, baseline, f"{row.peer / row.ours:.2f}x", "end"),
    ]


def draw(device: str, rows: list[Row]) -> str:
    marks: list[str] = []
    y = TOP
    for index, row in enumerate(rows):
        if index > 0 and row.name.split("-")[0] != rows[index - 1].name.split("-")[0]:
            y += GROUP_GAP
        marks += draw_row(row, y)
        y += ROW

    height = y + 30
    parts = [box(0, 0, WIDTH, height, "white")]
    parts.append(
        text(16, 24, f"Time as a share of the peer's, on one {device}. Shorter is faster.")
    )
    for x, width, colour, label in (
        (LEFT, 22, OURS, "libmla"),
        (LEFT + 90, 2, INK, "hardware floor"),
        (LEFT + 210, 2, PEER, "the fastest peer"),
    ):
        parts += [box(x, 41, width, BAR, colour), text(x + width + 6, 52, label, colour=FAINT)]
    parts += [text(RIGHT + 52, 62, "µs", "end", FAINT), text(WIDTH - 16, 62, "speed", "end", FAINT)]
    for quarter in range(5):
        at = x_of(quarter / 4)
        parts += [
            box(at, TOP - 6, 1, y - TOP + 6, GRID),
            text(at, y + 16, f"{quarter * 25}%", "middle", FAINT),
        ]
    parts += [*marks, box(x_of(1) - 1, TOP - 6, 2, y - TOP + 6, PEER)]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="Helvetica, Arial, sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path, help="from mla bench --peers FILE --csv")
    parser.add_argument(
        "--peers", type=Path, default=Path(__file__).with_name("peers.csv"), help="for the floors"
    )
    options = parser.parse_args()
    try:
        svg = draw(*read_rows(options.results, options.peers))
    except (OSError, ValueError, csv.Error) as error:
        parser.error(str(error))
    sys.stdout.buffer.write(svg.encode())


if __name__ == "__main__":
    main()
