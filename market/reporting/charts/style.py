"""The marks, colors and layout that all charts share.

Columns have fixed names (`series`, `panel`, `x`, `mean`, `low`, `high`), so a user's text is only
ever data, and never part of a Vega expression.
"""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

import altair as alt
import polars as pl

from market.formatting import CONTROL_ESCAPES

Chart = Any  # Altair's chart classes have no useful common type

# Okabe and Ito's palette, which is distinguishable with every common color vision deficiency.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"]
DASHES = [[1, 0], [6, 3], [2, 2], [8, 3, 2, 3]]
GRAY = "#666666"
MAX_MARKED_POINTS = 12  # a line with more points shows no markers
# In pixels.
WIDTH = 720
HEIGHT = 300
PANEL_HEIGHT = 200
ROW_HEIGHT = 26
CHARACTER_WIDTH = 7

# Vega's own format "~s" gives all ticks one prefix, as in 0k and 0.5k, and shows 0.5 as 500m.
_SHORT_LABEL = "format(datum.value, abs(datum.value) < 1000 ? '~r' : '~s')"
_CONFIG = {
    "font": "Helvetica, Arial, sans-serif",
    "view": {"stroke": None},
    "title": {"fontSize": 15, "subtitleFontSize": 12, "subtitleColor": GRAY},
    "axis": {
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": 400,
        "gridColor": "#ececec",
    },
    "legend": {"labelFontSize": 12},
}


def create_chart(rows: pl.DataFrame) -> Chart:
    """Create a chart of `rows`, embedded as CSV, which is compact and which Altair never checks."""
    parsers: Any = {name: "number" for name, dtype in rows.schema.items() if dtype.is_numeric()}
    text = rows.with_columns(pl.selectors.float().round_sig_figs(6)).write_csv()
    text = text.translate(CONTROL_ESCAPES)
    data_format = alt.CsvDataFormat(type="csv", parse=parsers)
    return alt.Chart(alt.InlineData(values=text, format=data_format))


def escape_labels(labels: Iterable[str]) -> list[str]:
    """Return `labels` as `create_chart` embeds them. SVG cannot hold a control character."""
    return [label.translate(CONTROL_ESCAPES) for label in labels]


def encode_series(
    labels: Sequence[str], *, dashed: bool = False, colors: dict[str, str] | None = None
) -> dict[str, Any]:
    """Return the encoding channels that tell the values of `series` apart.

    Args:
        labels: The values, in the legend's order. Repeats are ignored.
        dashed: Add a dash pattern if there are more series than colors.
        colors: The color of each label. By default, the palette in order.
    """
    labels = list(dict.fromkeys(labels))
    widths = [30 + CHARACTER_WIDTH * len(label) for label in labels]
    legend = alt.Legend(
        title=None,
        orient="bottom",
        labelLimit=WIDTH,
        symbolOpacity=1,
        symbolStrokeWidth=2.5,
        columns=len(labels) if sum(widths) < WIDTH else max(1, WIDTH // max(widths)),
    )
    colors = colors or dict(zip(labels, cycle(COLORS)))
    scale = alt.Scale(domain=escape_labels(labels), range=[colors[label] for label in labels])
    channels: dict[str, Any] = {"color": alt.Color("series:N", scale=scale, legend=legend)}
    if dashed and len(labels) > len(COLORS):
        dashes = [DASHES[index // len(COLORS) % len(DASHES)] for index in range(len(labels))]
        scale = alt.Scale(domain=escape_labels(labels), range=dashes)
        channels["strokeDash"] = alt.StrokeDash("series:N", scale=scale, legend=legend)
    return channels


def encode_tooltips(**titles: str) -> list[Any]:
    """Return a tooltip for `series`, and one for each numeric column with its title."""
    return [
        alt.Tooltip("series:N", title="series"),
        *(alt.Tooltip(f"{name}:Q", title=title, format=",.4~r") for name, title in titles.items()),
    ]


def encode_x(points: pl.DataFrame, title: str) -> alt.X:
    """Return a horizontal axis along `date` if `points` has that column, and else along `x`."""
    if "date" in points:
        # In UTC, so that the reader's time zone shifts no date.
        axis = alt.Axis(grid=False, tickCount=6, labelExpr="utcFormat(datum.value, '%-d %b %Y')")
        return alt.X("date:T", title=None, scale=alt.Scale(type="utc"), axis=axis)
    axis = alt.Axis(tickMinStep=1 if points["x"].dtype.is_integer() else alt.Undefined, grid=False)
    return alt.X("x:Q", title=title, scale=alt.Scale(zero=False, nice=False), axis=axis)


def plot_bands(
    points: pl.DataFrame,
    labels: list[str],
    x_title: str,
    y_title: str,
    colors: dict[str, str] | None = None,
) -> Chart:
    """Plot a line through `mean` at `x` for each `series`, in a band from `low` to `high`."""
    base = create_chart(points).encode(encode_x(points, x_title))
    tooltips = encode_tooltips(x=x_title, mean=y_title, low="low", high="high")
    if "date" in points:
        tooltips.append(alt.Tooltip("utcyearmonthdate(date):T", title="date"))
    y = alt.Y("mean:Q", title=y_title, scale=alt.Scale(zero=False))
    color = encode_series(labels, colors=colors)
    marker_opacity = 1 if points["x"].n_unique() <= MAX_MARKED_POINTS else 0
    return alt.layer(
        base.mark_area(opacity=0.16).encode(alt.Y("low:Q", title=y_title), y2="high:Q", **color),
        base.mark_line(strokeWidth=2).encode(
            y, **encode_series(labels, dashed=True, colors=colors)
        ),
        base.mark_circle(size=45, opacity=marker_opacity).encode(y, **color, tooltip=tooltips),
    )


def plot_bars(
    rows: pl.DataFrame, labels: list[str], *, title: str, x_title: str, subtitle: str
) -> Chart:
    """Plot each `bar` with its interval, colored by `series`, in a facet for each `panel`."""
    bars = rows["bar"].unique(maintain_order=True).to_list()
    y = alt.Y(
        "bar:N",
        sort=escape_labels(bars),
        title=None,
        axis=alt.Axis(labelLimit=200, labelFontSize=12),
    )
    x = alt.X("mean:Q", title=x_title, axis=alt.Axis(tickCount=4, labelExpr=_SHORT_LABEL))
    base = create_chart(rows).encode(y)
    color = encode_series(labels)["color"].legend(None)
    tooltips = encode_tooltips(mean=x_title, low="low", high="high")
    intervals = base.mark_rule(color=GRAY, strokeWidth=2)
    chart = alt.layer(
        base.mark_bar().encode(x, color, tooltip=tooltips),
        intervals.encode(alt.X("low:Q", title=x_title), x2="high:Q"),
    )
    label_width = min(200, CHARACTER_WIDTH * max(map(len, bars), default=0))
    height = ROW_HEIGHT * len(bars) + 1
    return finalize_chart(chart, rows, title, subtitle, height=height, label_width=label_width)


def finalize_chart(
    chart: Chart,
    rows: pl.DataFrame,
    title: str,
    subtitle: str = "",
    *,
    height: int | None = None,
    label_width: int = 0,
) -> Chart:
    """Size, title and style a chart, with a facet for each value of the column `panel`.

    Args:
        chart: The layers.
        rows: Their data.
        title: The title.
        subtitle: The subtitle, if any.
        height: The height of each panel in pixels, if it depends on the data.
        label_width: The pixels to leave for long labels on the vertical axis.
    """
    panels = rows["panel"].unique(maintain_order=True).to_list() if "panel" in rows else []
    width = WIDTH - label_width
    if len(panels) > 1:
        column_count = 2 if len(panels) in (2, 4) else 3
        width = (width - 20 * (column_count - 1)) // column_count
        header = alt.Header(
            title=None, labelFontSize=12, labelFontWeight=600, labelLimit=width + 15
        )
        chart = chart.properties(width=width, height=height or PANEL_HEIGHT)
        facet = alt.Facet("panel:N", sort=escape_labels(panels), header=header)
        chart = chart.facet(facet, columns=column_count)
        chart = chart.resolve_axis(x="independent")  # or an empty cell of the grid gets an axis
    else:
        chart = chart.properties(width=width, height=height or HEIGHT)
    title, subtitle = escape_labels(text[:1].upper() + text[1:] for text in (title, subtitle))
    heading = alt.Title(title, subtitle=subtitle or alt.Undefined, anchor="start", offset=10)
    return chart.properties(title=heading, config=_CONFIG)
