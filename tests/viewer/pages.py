"""Reading what the viewer shows."""

import io
import json
from urllib.parse import quote

import numpy as np
from PIL import Image


def open_case(page, run, case_id):
    page.goto(f"{(run / 'index.html').as_uri()}#case={quote(case_id, safe='')}")
    page.get_by_role("heading", name=case_id, exact=True).wait_for()


def case_data(folder):
    return json.loads((folder / "viewer_data.js").read_text().partition(" = ")[2].rstrip(";\n"))


def pixels(locator):
    return np.array(Image.open(io.BytesIO(locator.screenshot())).convert("L"), dtype=float)


def box_in(panel, selector):
    """An element's rows and columns in a screenshot of the panel."""
    outer, inner = panel.bounding_box(), panel.locator(selector).first.bounding_box()
    top, left = inner["y"] - outer["y"], inner["x"] - outer["x"]
    return np.s_[round(top) : round(top + inner["height"]), round(left) : round(left + inner["width"])]


def middle(box):
    return tuple((side.start + side.stop) // 2 for side in box)


def rows(page, table):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.locator(f"{table} tbody tr").evaluate_all(cells)
