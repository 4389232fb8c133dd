"""Draws what `draftree run --show-steps` prints as an SVG picture, on standard output.

usage: python3 -m scripts.release.draw_steps BINARY PROMPT [FLAG...] > docs/show-steps.svg
"""

import os
import re
import shlex
import subprocess
import sys
from html import escape
from itertools import groupby

COLUMNS = 80
CELL_WIDTH, LINE_HEIGHT, MARGIN = 8.43, 19, 14
# By the terminal's code for each colour. The command itself is grey.
COLOURS = {"0": "#e6edf3", "32": "#56d364", "35": "#db8cf7", "36": "#56d4dd", "2": "#9198a1"}

Row = list[tuple[str, str]]


def rows_of(output: str) -> list[Row]:
    """Each row holds its letters with their colours, wrapped as a terminal wraps them."""
    rows: list[Row] = [[]]
    colour = COLOURS["0"]
    for code, letter in re.findall(r"\x1b\[(\d+)m|(.)", output.rstrip("\n"), re.DOTALL):
        if code:
            colour = COLOURS[code]
        elif letter == "\n":
            rows.append([])
        elif len(rows[-1]) == COLUMNS:
            rows.append([(letter, colour)])
        else:
            rows[-1].append((letter, colour))
    return rows


def draw(rows: list[Row]) -> str:
    width, height = round(COLUMNS * CELL_WIDTH) + 2 * MARGIN, len(rows) * LINE_HEIGHT + 2 * MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14">',
        "<title>An answer with each token coloured by who guessed it</title>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#0d1117"/>',
    ]
    for number, row in enumerate(rows, 1):
        runs = [(colour, "".join(cell[0] for cell in cells)) for colour, cells in groupby(row, lambda cell: cell[1])]
        spans = "".join(f'<tspan fill="{colour}">{escape(text)}</tspan>' for colour, text in runs)
        lines.append(f'<text x="{MARGIN}" y="{MARGIN + number * LINE_HEIGHT - 5}" xml:space="preserve">{spans}</text>')
    return "\n".join([*lines, "</svg>"])


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    binary, *words = sys.argv[1:]
    words = ["run", "--show-steps", *words]
    environment = os.environ | {"CLICOLOR_FORCE": "1"}
    output = subprocess.run([binary, *words], env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(draw(rows_of(f"\x1b[2m$ draftree {shlex.join(words)}\x1b[0m\n{output}")))


if __name__ == "__main__":
    main()
