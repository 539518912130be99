"""The manual's examples run and print the documented output, and its links resolve.

Each page runs in order, in an empty directory. A block whose first line is `# file: NAME` is saved
under that name. `python` and `sh` blocks are executed, and so are `toml` blocks that are complete
scenarios. An `output` block holds the standard output of the preceding block. Other blocks are
not executed. A page must save every chart that it embeds.

With REWRITE_DOCS=1, each page's output blocks and charts are replaced by the actual ones.
"""

import io
import os
import re
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

import pytest

import market
from tests.support import ROOT

README = ROOT / "README.md"
MANUAL_PAGES = sorted((ROOT / "docs").rglob("*.md"))
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
IMAGE_PATTERN = re.compile(r"!\[[^]]*\]\(([^)]+)\)")
RELATIVE_LINK_PATTERN = re.compile(r"\]\(([^)#:]*)(?:#([^)]*))?\)")
ROUNDED_NUMBER_PATTERN = re.compile(r"(\d+(?:[.,]\d+)+)")
CPU_TIME_PATTERN = re.compile(r"\d[\d.,]* s *$", re.MULTILINE)  # the last column of a study's table
REWRITE_DOCS = os.environ.get("REWRITE_DOCS") == "1"

parametrize_pages = pytest.mark.parametrize(
    "page", [README, *MANUAL_PAGES], ids=lambda page: page.relative_to(ROOT).as_posix()
)


@parametrize_pages
@pytest.mark.slow
def test_examples_print_documented_output(page, cli, monkeypatch):
    main_module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main_module)
    monkeypatch.syspath_prepend(Path.cwd())
    source = page.read_text()
    actual = None
    replacements = []
    for block in CODE_BLOCK_PATTERN.finditer(source):
        language, text = block.groups()
        if language == "output":
            assert actual, f"the block before this output block printed nothing:\n{text}"
            assert REWRITE_DOCS or is_matching_output(text, actual), (
                f"expected:\n{text}\nactual:\n{actual}"
            )
            replacements.append((block.span(2), actual))
        actual = run_block(language, text, page, cli, main_module)

    charts = [page.parent / path for path in IMAGE_PATTERN.findall(source)]
    assert [chart.name for chart in charts if not Path(chart.name).exists()] == []
    if REWRITE_DOCS:
        for (start, end), output in reversed(replacements):
            source = source[:start] + re.sub(" +\n", "\n", output) + source[end:]
        page.write_text(source)
        for chart in charts:
            shutil.copy(chart.name, chart)


@pytest.mark.parametrize(
    ("actual", "is_match"),
    [
        ("mf  wins by 0.124 on 3 seeds\n", True),
        ("mf wins by 0.125 on 3 seeds", False),
        ("mf wins by -0.123 on 3 seeds", False),
        ("mf wins by 0.123 on 4 seeds", False),
        ("mf loses by 0.123 on 3 seeds", False),
        ("mf wins by 0.123", False),
    ],
)
def test_output_comparison_tolerates_only_whitespace_and_last_digit(actual, is_match):
    assert is_matching_output("mf wins by 0.123 on 3 seeds", actual) == is_match


def test_output_comparison_ignores_only_the_value_of_a_cpu_time():
    assert is_matching_output("mf  0.123  0.02 s\n", "mf  0.123  1,300 s\n")
    assert not is_matching_output("mf  0.123  0.02 s\n", "mf  0.125  0.02 s\n")
    assert not is_matching_output("mf  0.123  0.02 s\n", "mf  0.123\n")


@parametrize_pages
def test_relative_links_resolve(page):
    broken_links = []
    for path, anchor in RELATIVE_LINK_PATTERN.findall(read_prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


def test_readme_links_to_every_page():
    readme_text = README.read_text()
    paths = [page.relative_to(ROOT).as_posix() for page in MANUAL_PAGES]
    assert [path for path in paths if f"({path})" not in readme_text] == []


def run_block(language, text, page, cli, main_module):
    """Save or execute a code block, and return its standard output, or None if it has none."""
    first_line, _, body = text.partition("\n")
    if first_line.startswith("# file: "):
        Path(first_line.removeprefix("# file: ")).write_text(body)
    elif language == "python":
        with redirect_stdout(io.StringIO()) as stdout:
            exec(compile(text, page.name, "exec", dont_inherit=True), vars(main_module))
        return stdout.getvalue()
    elif language == "toml" and re.search("^steps = ", text, re.MULTILINE):
        Path("example.toml").write_text(text)
        assert market.run("example.toml").complete
    elif language == "sh":
        return "".join(run_shell_line(cli, line) for line in text.replace("\\\n", "").splitlines())
    return None


def run_shell_line(cli, line):
    """Run a `recmarket` command, and return its standard output unless `line` redirects it."""
    command, _, redirect_path = line.partition(" > ")
    program, *arguments = shlex.split(command, comments=True) or [None]
    if program != "recmarket":  # installation is tested separately
        assert program in (None, "pip", "make"), f"unsupported program {program!r} in {line!r}"
        return ""
    result = cli(*arguments)
    assert result.code == 0, f"{line}\n{result.err}"
    if redirect_path:
        Path(redirect_path).write_text(result.out)
        return ""
    return result.out


def is_matching_output(expected, actual):
    """Compare two outputs, ignoring whitespace and rounding differences between processors.

    The last digit of a number such as 0.123 or 1,234 may differ by one. CPU times may differ.
    """
    expected, actual = (CPU_TIME_PATTERN.sub("TIME", text) for text in (expected, actual))
    # The pattern has one group, so the parts alternate between text and numbers.
    expected_parts = ROUNDED_NUMBER_PATTERN.split(" ".join(expected.split()))
    actual_parts = ROUNDED_NUMBER_PATTERN.split(" ".join(actual.split()))
    if expected_parts[::2] != actual_parts[::2]:
        return False
    return all(map(is_matching_number, expected_parts[1::2], actual_parts[1::2]))


def is_matching_number(expected, actual):
    decimals = len(expected.partition(".")[2])
    difference = float(expected.replace(",", "")) - float(actual.replace(",", ""))
    return abs(difference) < 1.5 * 10**-decimals


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def read_anchors(page):
    headings = re.findall("^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
