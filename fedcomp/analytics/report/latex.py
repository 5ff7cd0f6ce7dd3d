"""A LaTeX document, from which each table can be copied. It takes in figure-1.pdf and the rest."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from fedcomp.analytics.report.document import (
    UPRIGHT,
    Block,
    Document,
    Facts,
    Figure,
    Item,
    Section,
    Table,
    legible,
)

# Each sign, followed by its command.
_SIGNS = (
    "≥geq ⩾geq ≤leq ⩽leq ≠neq ≈approx ≡equiv ∼sim ∝propto ∞infty √surd ∑sum ∏prod ∂partial ∆Delta "
    "∈in ∩cap ∪cup ∅emptyset ∓mp ⋅cdot ∙bullet ∗ast ↔leftrightarrow ⇒Rightarrow λlambda ΛLambda "
    "ϕphi ϑvartheta ϵepsilon ςvarsigma"
)
_COMMANDS = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    # After the end of a row, these would be read as its options.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    **{each[0]: rf"\ensuremath{{\{each[1:]}}}" for each in _SIGNS.split()},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\textquotedbl{}",
    "–": "--",
    "−": r"\ensuremath{-}",
    "′": r"\ensuremath{'}",
}
_GREEK = "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"
_PREAMBLE = r"""\documentclass[10pt]{article}
\usepackage[a4paper,margin=20mm]{geometry}
\usepackage{array,booktabs,graphicx,longtable,iftex,pdflscape}
\ifPDFTeX\usepackage[T1]{fontenc}\usepackage{lmodern}\else\usepackage{fontspec}\fi
\setlength{\parindent}{0pt}
\setlength{\parskip}{4pt}
\setlength{\tabcolsep}{3pt}
\AtBeginDocument{\setlength{\LTcapwidth}{\textwidth}}
\setlength{\LTpost}{0pt}
\sloppy
% Starts a new page unless so many lines are left on this one.
\newcommand{\room}[1]{\par\penalty0\relax\ifdim\pagegoal<\maxdimen
  \ifdim\dimexpr\pagegoal-\pagetotal\relax<#1\baselineskip\newpage\fi\fi}
% A picture at its own size, or as much smaller as the page needs.
\newsavebox{\drawn}
\newcommand{\fitted}[1]{\sbox{\drawn}{\includegraphics{#1}}%
  \ifdim\wd\drawn>\linewidth\sbox{\drawn}{\resizebox{\linewidth}{!}{\usebox{\drawn}}}\fi
  \ifdim\ht\drawn>.75\textheight\sbox{\drawn}{\resizebox{!}{.75\textheight}{\usebox{\drawn}}}\fi
  \usebox{\drawn}}
% pdfLaTeX stops at a letter that it lacks, so give it the letter's code to print.
\newcommand{\ifLacking}[2]{\ifPDFTeX\ifcsname u8:\detokenize{#1}\endcsname\else
  \DeclareUnicodeCharacter{#2}{{[}U+#2{]}}\fi\fi}"""
# A longer table may start anywhere, and run over to the next page.
_MOST_LINES_TOGETHER = 30


def _letter(letter: str) -> str:
    if letter in _COMMANDS:
        return _COMMANDS[letter]
    if letter in _GREEK:
        name = unicodedata.name(letter).split()[-1]
        return rf"\ensuremath{{\{name.lower() if letter.islower() else name.title()}}}"
    plain = unicodedata.normalize("NFKC", letter)
    if plain == letter:
        return letter
    form = unicodedata.decomposition(letter).partition(" ")[0]
    if form in ("<super>", "<sub>"):
        return rf"\text{form[1:-1]}script{{{escaped(plain)}}}"
    return escaped(plain)


def escaped(text: str) -> str:
    # Doubled, each of these would be joined into another sign.
    pieces = re.split(r"(?<=[-,'])(?=[-,'])", unicodedata.normalize("NFC", legible(text)))
    return "{}".join("".join(map(_letter, piece)) for piece in pieces)


def as_latex(document: Document) -> str:
    lines = [r"\begin{document}"]
    if document.mark:
        lines.append(rf"\pagestyle{{myheadings}}\markright{{\upshape {escaped(document.mark)}}}")
    title = [rf"\section*{{\raggedright {escaped(document.title)}}}"] if document.title else []
    for width, blocks in document.pages() or [(UPRIGHT, [])]:
        page, title = [*title, *_blocks(blocks, width)], []
        lines += [r"\begin{landscape}", *page, r"\end{landscape}"] if width > UPRIGHT else page
    lines.append("\\end{document}\n")
    body = "\n".join(lines)
    unusual = sorted(letter for letter in set(body) if not letter.isascii())
    return "\n".join([_PREAMBLE, *(rf"\ifLacking{{{c}}}{{{ord(c):04X}}}" for c in unusual), body])


def _list(items: Sequence[Item]) -> Iterator[str]:
    if items:
        yield r"\begin{itemize}\setlength{\itemsep}{0pt}"
        for item in items:
            yield from [rf"\item {escaped(item.text)}", *_list(item.details)]
        yield r"\end{itemize}"


def _room_for(block: Block) -> int:
    """The lines that keep a heading with its first table or figure, and a table in one piece."""
    match block:
        case Table():
            return min(len(block.rows) + 8, _MOST_LINES_TOGETHER)
        case Figure():
            return min(round(6 * block.size[1]) + 10, _MOST_LINES_TOGETHER)
        case Section(_, blocks):
            return 4 + max(map(_room_for, blocks[:2]), default=0)
    return 0


def _blocks(blocks: Sequence[tuple[int, Block]], width: int) -> Iterator[str]:
    for (is_list, depth), alike in itertools.groupby(blocks, lambda p: (type(p[1]) is Item, p[0])):
        run = [block for _, block in alike]
        if is_list:
            yield from _list([each for each in run if isinstance(each, Item)])
            continue
        for block in run:
            match block:
                case str() if block:
                    yield f"{escaped(block)}\n"
                case Facts(pairs):
                    yield "\\newline\n".join(f"{escaped(a)}: {escaped(b)}" for a, b in pairs) + "\n"
                case Section(title) if title:
                    yield rf"\room{{{_room_for(block)}}}"
                    yield rf"\{'sub' * min(depth + 1, 2)}section*{{{escaped(title)}}}"
                case Table():
                    for index, part in enumerate(block.split(width)):
                        if index:
                            yield r"\addtocounter{table}{-1}"
                        yield from _table(part, width)
                case Figure():
                    yield from _figure(block)


def _footnote(block: Table | Figure) -> str:
    return rf"{{\footnotesize {escaped(block.footnote)}\par}}"


def _figure(figure: Figure) -> Iterator[str]:
    file = f"figure-{figure.number}.pdf"
    yield r"\par\bigskip\begin{minipage}{\linewidth}\centering"
    yield rf"Figure {figure.number}: {escaped(figure.marked_title)}\par\medskip"
    yield rf"\IfFileExists{{{file}}}{{\fitted{{{file}}}}}{{{file} is not in this folder.}}\par"
    yield rf"\raggedright{_footnote(figure)}\end{{minipage}}" + "\n"


def _table(table: Table, width: int) -> Iterator[str]:
    needs = table.widths(width)
    columns = "".join(
        rf">{{\ragged{'left' if index else 'right'}\arraybackslash}}"
        rf"p{{\dimexpr{0.99 * need / sum(needs):.3f}\linewidth-2\tabcolsep}}"
        for index, need in enumerate(needs)
    )
    names = ("~".join(map(escaped, name.split("\N{NO-BREAK SPACE}"))) for name in table.headings())
    header = " & ".join(rf"\textbf{{{name}}}" for name in names)
    yield rf"\room{{{_room_for(table)}}}"
    yield rf"{{\footnotesize\begin{{longtable}}{{{columns}}}"
    yield rf"\caption{{{escaped(table.marked_title)}}}\\"
    yield rf"\toprule {header} \\ \midrule \endfirsthead"
    yield rf"\toprule {header} \\ \midrule \endhead"
    for row in table.rows:
        indent = r"\hangindent1em\quad " if row.is_indented else ""
        yield indent + " & ".join(map(escaped, table.cells_of(row))) + r" \\"
    yield "\\bottomrule\n\\end{longtable}}"
    yield _footnote(table) + "\n"
