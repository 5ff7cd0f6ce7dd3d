import re
from importlib import import_module

import pytest

import fedcomp as fc
from fedcomp.cli.main import COMMANDS
from tests.processes import ROOT, output_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    """Of a whole page, or with `#Heading` after its name, of that section."""
    path, _, heading = page.partition("#")
    text = (ROOT / path).read_text()
    return text.split(f"\n## {heading}\n")[1].partition("\n## ")[0] if heading else text


def python_in(page):
    blocks = re.findall(r"^```python\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)
    assert blocks
    return "\n".join(blocks)


def test_the_readme_runs_as_a_script_with_no_main_guard_and_no_concrete(tmp_path):
    without = "import sys; sys.modules['concrete'] = None\n"
    (tmp_path / "script.py").write_text(without + python_in("README.md"))
    output = output_of("script.py", cwd=tmp_path, FEDCOMP_HOME=str(tmp_path))
    assert output.split("\n")[:4] == ["2"] * 4
    assert "No client is sent threshold" in output
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.parametrize(
    "page",
    [
        "language.md",
        pytest.param("local-computations.md", marks=pytest.mark.slow),
        "encryption.md",
        "extending.md#Analyses",
        "extending.md#Compiler passes",
        "extending.md#Circuits as objects",
        pytest.param("prediction.md", marks=pytest.mark.slow),
    ],
)
def test_a_pages_code_runs(page, tmp_path):
    code = python_in(f"docs/{page}")
    assert "assert " in code
    output_of("-c", code, cwd=tmp_path)


def test_the_architecture_page_prints_what_it_shows():
    page = (ROOT / "docs" / "architecture.md").read_text()
    shown = re.findall(r"^```\n\n```text\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert output_of("-c", python_in("docs/architecture.md")) == "".join(shown)


def test_the_page_on_protocols_documents_each_name_and_quotes_the_example():
    page = text_of("docs/extending.md#Protocols")
    assert [name for name in fc.protocols.__all__ if not re.search(rf"\b{name}\b", page)] == []
    example = " ".join((ROOT / "examples" / "paillier.py").read_text().split())
    quotes = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[:-1]
    assert all(" ".join(quote.split()).removesuffix(" ...") in example for quote in quotes)


def test_every_public_name_is_documented():
    api, passes = text_of("docs/api.md"), text_of("docs/extending.md#Compiler passes")
    assert [name for name in [*fc.__all__, *COMMANDS] if not re.search(rf"`{name}\b", api)] == []
    assert [name for name in fc.ir.__all__ if not re.search(rf"`(ir\.)?{name}\b", passes)] == []


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_in(target), anchor


@pytest.mark.parametrize("package", ["aggregators", "templates", "learning.templates"])
def test_the_page_on_the_language_has_each_name_of_its_libraries(package):
    page, names = (
        (ROOT / "docs" / "language.md").read_text(),
        import_module(f"fedcomp.{package}").__all__,
    )
    assert [name for name in names if not re.search(rf"\b{name}\b", page)] == []
