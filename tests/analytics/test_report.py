"""A Document in each format, and a single command's result in them."""

import csv
import html.parser
import io
import re
import shutil
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import docx
import openpyxl
import pytest

from fedcomp.analytics import report
from fedcomp.analytics.methods.inference import Estimate
from fedcomp.analytics.methods.regress.effects import effect_decimals, effect_text
from fedcomp.analytics.paper.provenance import is_earlier_csv
from fedcomp.analytics.report import Context, Document, Facts, Figure, Item, Section, Table
from fedcomp.analytics.report.latex import escaped
from fedcomp.analytics.report.pictures import picture
from tests.analytics.support import patients, study

NAME, LEVEL = "<script>alert(1)</script>", '=HYPERLINK("x")\x1b[2J"><img src=x>'


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links |= {value for name, value in attributes if name.endswith(("src", "href"))}

    def handle_data(self, data):
        self.texts.append(data.replace("\xa0", " "))


def texts_in(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def everywhere(text):
    """A document with `text` in each place that takes one."""
    table = Table(text, [text, text], [[text, text]], [text], text)
    blocks = [text, Item(text, [text]), Facts([(text, text)]), table]
    return Document([Section(text, blocks)], text).numbered()


def compile_latex(folder):
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "tables.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout[-600:]


needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")

REVIEW = Document(
    [
        Section(
            "Reads", ["These columns.", Item("age", ["in years", Item("0 to 120", ["or so"])])]
        ),
        Section("Flags", [Item("word " * 30)], is_caution=True),
    ],
    "A review",
)


def test_nested_lists_and_cautions_as_text():
    assert report.as_text(REVIEW).splitlines() == [
        "A review",
        "",
        "Reads",
        "-----",
        "These columns.",
        "  * age",
        "      - in years",
        "      - 0 to 120",
        "          - or so",
        "",
        "Flags",
        "-----",
        "  *" + " word" * 19,
        "   " + " word" * 11,
    ]


def test_nested_lists_and_cautions_in_the_other_formats():
    page = report.as_html(REVIEW)
    assert "<li>age<ul><li>in years</li><li>0 to 120<ul><li>or so</li></ul></li></ul></li>" in page
    assert '<section class="caution">\n<h2>Flags</h2>' in page
    paragraphs = docx.Document(io.BytesIO(report.as_word(REVIEW))).paragraphs
    assert [p.style.name for p in paragraphs if p.text == "or so"] == ["List Bullet 3"]
    assert report.as_latex(REVIEW).count(r"\begin{itemize}") == 4
    assert '"    or so"' in report.as_csv(REVIEW)


def test_a_table_too_wide_for_the_page_or_the_terminal_is_continued():
    header = ["Group", *(f"g{index} (n = 1,000)" for index in range(20))]
    cells = [f"{index}.0 (100.0 to 200.0)" for index in range(20)]
    document = Document([Table("Wide", header, [["age", *cells]], ["A note."])])
    text = report.as_text(document)
    assert max(map(len, text.splitlines())) <= 130 and text.count("A note.") == 1
    assert re.findall(r"\d+\.0 \(.*?\)", text) == cells
    parts = docx.Document(io.BytesIO(report.as_word(document))).tables
    assert len(parts) > 1 and {part.cell(1, 0).text for part in parts} == {"age"}
    assert [cell.text for part in parts for cell in part.rows[1].cells[1:]] == cells


def test_a_wide_table_turns_only_its_own_page():
    wide = Table("Wide", ["", *"abcdefg"], [["age", *["10.0 (100.0 to 200.0)"] * 7]])
    narrow = Table("Narrow", ["", "n"], [["age", "12"]])
    sections = [
        ("Before", [narrow, "Closing."]),
        ("Turned", ["Leading.", wide]),
        ("After", [narrow]),
    ]
    document = Document([Section(*each) for each in sections], "Title")
    word = docx.Document(io.BytesIO(report.as_word(document)))
    assert [page.page_width > page.page_height for page in word.sections] == [False, True, False]
    [turned] = re.findall(r"begin{landscape}(.*?)end{landscape}", report.as_latex(document), re.S)
    words = "Title|Before|Narrow|Closing|Turned|Leading|Wide|After"
    assert re.findall(words, turned) == ["Turned", "Leading", "Wide"]


@pytest.mark.parametrize(
    "text", ['=1+1 "><script>x</script> ]]> &amp; \\input{x} $^^5c_ #~%', "<r><t>x</t></r>"]
)
def test_users_text_stays_text_in_every_format(text):
    document = everywhere(text)
    page = Page(report.as_html(document))
    assert not {"script", "r", "t"} & set(page.tags) and text in page.texts
    book = openpyxl.load_workbook(io.BytesIO(report.as_excel(document)))
    cells = [cell for sheet in book for row in sheet for cell in row]
    assert text in [cell.value for cell in cells]
    assert {cell.data_type for cell in cells} <= {"s", "n"}
    assert docx.Document(io.BytesIO(report.as_word(document))).paragraphs[0].text == text
    assert text not in report.as_latex(document)
    assert not [
        c for row in csv.reader(io.StringIO(report.as_csv(document))) for c in row if c[0] == "="
    ]
    figure = Figure("A figure", lambda axes: axes.set_xlabel(text))
    assert text in texts_in(picture(figure, "svg"))


def test_control_characters_are_spelled_out():
    document = everywhere("a\x00\x1b\u202e\ufffe\xa0b")
    for write in (report.as_word, report.as_excel):
        with zipfile.ZipFile(io.BytesIO(write(document))) as archive:
            parts = [archive.read(part) for part in archive.namelist() if part.endswith(".xml")]
        texts = [node.text for part in parts for node in ElementTree.fromstring(part).iter()]
        assert "a\\x00\\x1b\\u202e\\ufffe b" in texts


def test_latex_has_no_command_of_the_users():
    assert escaped(r"[\input{x}] 5% ^^5c a--b ≥ β² ＼x") == (
        r"{[}\textbackslash{}input\{x\}{]} 5\% \textasciicircum{}\textasciicircum{}5c a-{}-b "
        r"\ensuremath{\geq} \ensuremath{\beta}\textsuperscript{2} \textbackslash{}x"
    )
    assert escaped("∞ √ Ⅱ ′ ϕ") == (
        r"\ensuremath{\infty} \ensuremath{\surd} II \ensuremath{'} \ensuremath{\phi}"
    )


@needs_latex
def test_pdflatex_compiles_whatever_letters_a_label_has(tmp_path):
    codes = [*range(0x20, 0x530), *range(0x1D00, 0x2800), 0x4E2D, *range(0xFF01, 0xFF60), 0x1F600]
    letters = [chr(code) for code in codes]
    lines = [" ".join(letters[start : start + 30]) for start in range(0, len(letters), 30)]
    document = Document([*everywhere('[*] $^^5c_ #~% & <|> `"∞ √ Ⅱ ′ ϕ 中').blocks, *lines])
    (tmp_path / "tables.tex").write_text(report.as_latex(document), "utf-8")
    compile_latex(tmp_path)


def test_figures_of_one_title_are_each_drawn():
    first, second = (Figure("Same", lambda axes, n=name: axes.set_xlabel(n)) for name in "ab")
    assert "a" in texts_in(picture(first, "svg")) and "b" in texts_in(picture(second, "svg"))


def test_letters_that_the_font_lacks_give_one_warning():
    with pytest.warns(UserWarning, match="Look at Ages, as PNG and PDF") as caught:
        picture(Figure("Ages", lambda axes: axes.set_xlabel("年齢")), "png")
    assert len(caught) == 1


def test_matplotlib_is_loaded_only_to_draw():
    program = "import sys, fedcomp.cli.report; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bmi>30 and a or not b > 1", "(Body mass > 30 and a) or not (b > 1)"),
        ("BMI / (a - (b - c)) in [1, 2]", "Body mass / (a - (b - c)) in (1, 2)"),
        ("HDL-C", "HDL-C"),
        ("blood pressure>140", "blood pressure>140"),
    ],
)
def test_expressions_are_worded_with_labels(text, words):
    assert Context(labels={"bmi": "Body mass"}).label(text) == words


def test_a_1_means_yes_only_in_a_condition():
    context = Context(labels={"old": "Over 69"}, derive={"old": "age >= 70"})
    assert context.group_labels(["0", "1"], "old", "old")["1"] == "Over 69: yes"
    assert context.group_labels(["0", "1"], "coded", "coded")["1"] == "coded = 1"


def test_decimals_are_even_and_lose_no_estimate():
    def ratio(*values):
        keys = "odds_ratio", "odds_low", "odds_high"
        return Estimate(coef=0, se=1, ratios=dict(zip(keys, values, strict=True)))

    terms = [ratio(1.0123, 1.0011, 1.0236), ratio(12.5, 2, 80), ratio(2e-5, 1e-9, 0.4)]
    assert [effect_text(term, effect_decimals(terms)) for term in terms] == [
        "1.012 (1.001 to 1.024)",
        "12.500 (2.000 to 80.000)",
        "2.0e-05 (1.0e-09 to 0.400)",
    ]
    assert [report.fixed(value, 1) for value in (16.15, 0.25, -0.01)] == ["16.2", "0.3", "0.0"]
    assert [report.percent(share) for share in (0, 0.04, 99.96)] == ["0.0", "<0.1", ">99.9"]


def test_users_text_stays_text_in_a_commands_page_its_csv_and_the_terminal():
    frame = patients().rename(columns={"age": NAME, "dose": "@dose"}).replace("low", LEVEL)
    result = study(frame).regress("died", [NAME, "@dose", "arm"], table=True)
    page = Page(result.to_html())
    assert not {"script", "img", "link", "a"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("table") == 2 and page.tags.count("svg") == 4
    assert {NAME, "Who saw what"} <= set(page.texts)
    cells = [cell.strip() for row in csv.reader(io.StringIO(result.to_csv())) for cell in row]
    assert "'@dose" in cells and any(cell.startswith("'  =HYPERLINK") for cell in cells)
    assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]
    assert "\x1b" not in f"{result}{result.to_html()}{result.to_csv()}"


def test_the_csv_states_its_rows_and_warnings_and_is_told_from_a_sites_file(tmp_path):
    result = study(patients(), min_cell=200).count("dose>1")
    assert (
        "39 dropped" in result.to_csv() and f"Warning: {result['warnings'][0]}" in result.to_csv()
    )
    earlier, site = tmp_path / "earlier.csv", tmp_path / "site.csv"
    earlier.write_text(result.to_csv(), "utf-8-sig")
    patients().to_csv(site, quoting=csv.QUOTE_ALL, encoding="utf-8-sig")
    assert is_earlier_csv(earlier) and not is_earlier_csv(site)


def test_odd_columns_still_make_a_page():
    frame = patients(60)[["age"]].assign(constant=1e9, empty=None, big=lambda own: own.age * 1e40)
    result = study(frame).stats(histograms=True, correlations=True)
    assert Page(result.to_html()).tags.count("svg") == 3
    assert result["correlations"]["r"][0][1] is None
    assert "NaN" not in result.to_json() and not re.search(r"\bnan\b", result.to_html())


def test_a_long_fact_cannot_pose_as_the_next_one():
    """A job's review lists its source as facts, by the numbers of its lines."""
    forged = "# A comment" + " " * 100 + "2: check_everything()"
    lines = report.as_text(Document([Facts([("1", forged), ("2", "pass")])])).splitlines()
    assert [line for line in lines if line.startswith("  2: ")] == ["  2: pass"]
