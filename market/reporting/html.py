"""Rendering a document as a self-contained HTML file, and `market.report`."""

import warnings
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import altair as alt
import attrs
import jinja2

from market.evaluation.validation import Validation
from market.experiments.ab_test.ab_test import ABTest
from market.experiments.comparison.study import Study, get_analysis
from market.experiments.loading import Results, open_results
from market.experiments.off_policy.study import OffPolicyStudy
from market.experiments.result import get_result
from market.experiments.storage import BRIEF_FILE, REPORT_FILE, is_report
from market.experiments.tuning.result import Tuning
from market.formatting import format_cell
from market.log.files import slugify, write_atomically
from market.log.reader import Log
from market.reporting import charts, pages
from market.reporting.document import Document, Explanation, Listing, Section, Table
from market.reporting.validation_summary import summarize_validation
from market.reporting.vega import VegaError, call_vl_convert
from strategies._utils.errors import InputError, RunError, truncate_repr
from strategies._utils.validation import validate_value

ImageFormat = Literal["png", "svg", "pdf"]


def report(
    source: Results | Validation | str | Path,
    out: str | Path | None = None,
    *,
    metrics: Any = None,
    images: ImageFormat | None = None,
    brief: bool = False,
    currency: str | None = None,
) -> Path:
    """Write an HTML report, and return its path.

    Args:
        source: A log, a study, an A/B test, an off-policy study, a reproduction, a tuning, or the
            directory of one. Or a validation, which needs `out`.
        out: The file to write. By default, `report.html` in the directory of `source`.
        metrics: Further metrics to chart, for a log or a study.
        images: Also save each chart in this format, in a directory `charts` beside the report.
        brief: Write a study's decision instead, as one printable page with no technical terms. The
            default file is then `brief.html`.
        currency: The three-letter code of the prices' currency, for a brief.
    """
    validate_value("images", images, ImageFormat | None)
    if currency is not None and not brief:
        raise InputError(f"currency {truncate_repr(currency)} applies only to a brief; add --brief")
    if brief and (metrics or images):
        raise InputError("a brief has no charts, so it takes neither metrics nor images")
    results = source if isinstance(source, Validation) else open_results(source)
    if out is None:
        is_temporary = isinstance(results, Study) and get_result(results).temporary_directory
        if isinstance(results, Validation) or results.folder is None or is_temporary:
            raise InputError("these results have no directory, so name the report's file with out=")
        out = results.folder / (BRIEF_FILE if brief else REPORT_FILE)
    path = Path(out)
    if path.is_file() and path.stat().st_size and not is_report(path):
        raise InputError(f"{path} is not a report of recmarket's; move it, or name another file")
    page = _build_brief(results, currency) if brief else _build_page(results, metrics)
    specifications = _get_chart_specifications(page)
    try:
        vega = None if brief else _load_vega_bundle()
    except VegaError as error:  # the verdict and the tables need no JavaScript
        vega = None
        message = f"The report has no charts, because {error}."
        page = attrs.evolve(page, warnings=[*page.warnings, message])
        warnings.warn(message, stacklevel=2)
    html = _load_template().render(page=page, charts=specifications, vega=vega, brief=brief)
    write_atomically(path, html.encode(errors="replace"))
    if images:
        _save_images(specifications, path.parent / "charts", images)
    return path


def _build_brief(results: Results | Validation, currency: str | None) -> Document:
    from market.reporting.brief.page import build_brief  # deferred: it imports `scipy.signal`

    if not isinstance(results, Study):
        raise InputError(
            f"a brief needs a study from compare, got a result of type {type(results).__name__}"
        )
    return build_brief(get_analysis(results), currency)


def _build_page(results: Results | Validation, metrics: Any) -> Document:
    if isinstance(results, Log):
        if results.manifest.kind == "import":
            return pages.build_history_page(results, metrics)
        return pages.build_run_page(results, metrics)
    if isinstance(results, Study):
        return pages.build_study_page(get_analysis(results), metrics)
    if isinstance(results, Tuning):
        return pages.build_tuning_page(results, metrics)
    if metrics:
        raise InputError("metrics can be added only to the report of a run or a study")
    if isinstance(results, Validation):
        return summarize_validation(results).extend([Section("", [charts.validation(results)])])
    if isinstance(results, ABTest):
        return pages.build_ab_test_page(results)
    if isinstance(results, OffPolicyStudy):
        return pages.build_off_policy_page(results)
    return pages.build_reproduction_page(results)


def _get_chart_specifications(page: Document) -> list[dict[str, Any]]:
    return [
        part if isinstance(part, dict) else part.to_dict(validate=False)
        for section in page.sections
        for part in section.parts
        if not isinstance(part, str | Table | Explanation | Listing)
    ]


def _save_images(
    specifications: list[dict[str, Any]], directory: Path, image_format: ImageFormat
) -> None:
    options = {"scale": 2} if image_format == "png" else {}
    try:
        images = call_vl_convert(
            f"vegalite_to_{image_format}", specifications, allowed_base_urls=[], **options
        )
    except VegaError as error:
        raise RunError(f"cannot save the images: {error}") from None
    for index, (specification, image) in enumerate(zip(specifications, images, strict=True)):
        name = slugify(specification["title"]["text"].lower())
        content = image.encode() if image_format == "svg" else image
        write_atomically(directory / f"{index + 1:02}-{name}.{image_format}", content)


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["format_cell"] = format_cell
    environment.tests["table"] = lambda part: isinstance(part, Table)
    environment.tests["explanation"] = lambda part: isinstance(part, Explanation)
    environment.tests["listing"] = lambda part: isinstance(part, Listing)
    return environment.from_string((resources.files(__package__) / "page.html").read_text("utf-8"))


@cache
def _load_vega_bundle() -> str:
    vega_lite_version = "_".join(alt.SCHEMA_VERSION.split(".")[:2])
    [bundle] = call_vl_convert("javascript_bundle", [None], vl_version=vega_lite_version)
    return str(bundle)
