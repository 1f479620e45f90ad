"""The data in a page of the viewer, and what must hold of it."""

import base64
import json
import os
import re
import subprocess
import sys
import zlib
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest
from runtimes import needs

from weftgrad.ir import watching
from weftgrad.lazy import plans, realize, record
from weftgrad.lazy.families import Families
from weftgrad.runtime.cache import Recent
from weftgrad.viz.page import write_page
from weftgrad.viz.recording import Recording

needs_graphviz = needs(find_spec("pygraphviz"), "needs pygraphviz")
# What may stand for a node in a kernel's IR, if not its own name.
SPELLINGS = {
    "add": "add|fma|atomic",
    "mul": "mul|fma",
    "contract": r"mul|fma|multiply\w*|dot",
    "attention_forward": r"\w*exp2?",
    "attention_backward": r"\w*exp2?",
}
# These only say which elements are read or written.
MOVES = {"contiguous", "iota", "index_value", "gather", "update", "scatter", "overlap"}
MOVES |= {"result", "exchange"}


def view_script(folder, name, text, **environment):
    """Runs `weftgrad viz` as a user would, and gives the page's path."""
    (folder / name).write_text(text)
    command = [sys.executable, "-m", "weftgrad", "viz", name]
    subprocess.run(command, cwd=folder, env=os.environ | environment, check=True, timeout=120)
    return folder / "weftgrad-viz.html"


@contextmanager
def recorded():
    """Records a part of this process, which starts with no plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watching, "watcher", watching.watcher)
        patch.setattr(record, "serial_for_record", record.serial_for_record)
        patch.setattr(plans, "_plans", Recent(512))
        patch.setattr(realize, "families", Families())
        (recording := Recording()).listen()
        yield recording
    recording.finish()


def unpacked(text):
    return json.loads(zlib.decompress(base64.b64decode(text)))


class Page:
    def __init__(self, path):
        self.path = path
        data = json.loads(re.search('id="data">(.*?)</script>', path.read_text("utf-8"))[1])
        self.sites, self.plans, self.summary = data["sites"], data["plans"], data["summary"]
        self.lines, self.scopes = data["lines"], data["scopes"]
        self.graphs = [unpacked(scope["graph"]) for scope in self.scopes]
        self.programs = list(map(unpacked, data["programs"]))
        self.timeline, self.memory = unpacked(data["timeline"]), unpacked(data["memory"])

    @classmethod
    def of(cls, recording, folder):
        write_page(recording, "test", path := folder / "page.html")
        return cls(path)

    def nodes(self, label=None):
        return [x for graph in self.graphs for x in graph["nodes"] if label in (None, x["label"])]

    def opened_by(self, node):
        return self.sites[node["sites"][0]]

    def ir(self, site):
        """Without its heading, which has its name."""
        return self.programs[site["program"]]["passes"][0]["text"].partition("\n")[2]

    def line(self, thing):
        """Its text, with a mark if it is that line's gradient."""
        line = self.lines[thing["line"]]
        text = line["context"][line["number"] - line["first"]].strip()
        return "gradient of " * line["label"].endswith("(gradient)") + text

    def misleading_nodes(self):
        """Those that open no kernel, or one whose IR does not have their operation."""
        for node in self.nodes():
            first, *_, last = 2 * node["label"].split()
            if first in ("input", "carry", "empty"):
                is_right = not node["sites"]
            elif not node["sites"] or first in MOVES or node["bodies"]:
                is_right = bool(node["sites"])
            else:
                name = SPELLINGS.get(last, last)
                is_right = re.search(rf"\b({name})_?\(", self.ir(self.opened_by(node)))
            if not is_right:
                yield node["label"], [self.sites[site]["name"] for site in node["sites"]]

    def sites_that_mark_nothing(self):
        for number, site in enumerate(self.sites):
            nodes = self.graphs[site["scope"]]["nodes"]
            if not any(number in node["sites"] + node["helpers"] for node in nodes):
                yield site["name"]

    def drawings(self):
        """The boxes and routes of each graph of tensors, and of each graph of blocks."""
        for graph in self.graphs:
            boxes = [x["box"] for x in graph["nodes"]]
            boxes += [x["connector"] for x in graph["edges"] if "connector" in x]
            yield boxes, [edge["route"] for edge in graph["edges"]]
        for flow in filter(None, (program["flow"] for program in self.programs)):
            yield [x["box"] for x in flow["boxes"]], [edge["route"] for edge in flow["edges"]]


def points_on(route):
    """Of its cubic curves, a pixel or two apart."""
    controls, points = np.array(route, float), []
    for start in range(0, len(route) - 1, 3):
        a, b, c, d = own = controls[start : start + 4]
        t = np.linspace(0, 1, 2 + int(np.abs(np.diff(own, axis=0)).sum()))[:, None]
        points.append((1 - t) ** 3 * a + 3 * (1 - t) * t * ((1 - t) * b + t * c) + t**3 * d)
    return np.concatenate(points)


def crossings(boxes, routes):
    """Each edge and a box that it goes into, by more than rounding does."""
    if not routes:
        return
    corners, sizes = np.split(np.array(boxes), 2, axis=1)
    lows, highs = corners + 2, corners + sizes - 2
    for number, route in enumerate(routes):
        points = points_on(route)
        for box in np.flatnonzero(((lows < points.max(0)) & (points.min(0) < highs)).all(1)):
            if ((lows[box] < points) & (points < highs[box])).all(1).any():
                yield number, int(box)
