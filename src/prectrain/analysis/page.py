"""Self-contained HTML pages: a template that escapes text, with figures inlined as SVG."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from prectrain.base.files import atomic_write

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
COLOURS = {
    "fp32": "#333333",
    "bf16-amp": "#56b4e9",
    "bf16-pure": "#0072b2",
    "fp16-amp": "#e69f00",
    "fp16-pure": "#d55e00",
    "fp8-amp": "#009e73",
    "fp8-pure": "#cc79a7",
}
_STYLE = {
    "svg.fonttype": "none",  # text stays text, which the browser can search
    "text.parse_math": False,  # a name with $ in it is no formula
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("prectrain.analysis"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    """Yield a figure, sized in inches, in the pages' style. Draw on it and call `svg` inside the block.

    Formulas are off, so give a logarithmic axis a plain formatter.
    """
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Figure(figsize=(width, height), layout="constrained")


def svg(drawing: Figure) -> Markup:
    """Return `drawing` as an element for a page. Matplotlib escapes the text inside it."""
    buffer = io.StringIO()
    drawing.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup("<svg" + buffer.getvalue().partition("<svg")[2])


def write_page(path: Path, template: str, **values: object) -> None:
    """Fill a file of templates/ that extends base.html, which needs a `title`, and write it to `path`."""
    page = _TEMPLATES.get_template(template).render(values)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))
