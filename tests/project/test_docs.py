"""Links in the manual, and mentions of its pages in the source, lead somewhere."""

import re

import pytest

SOURCE = ["bench", "crates", "deploy", "examples", "packaging", "python", "scripts", "tests", ".ci"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """The headings of a page, spelt as GitHub spells them in a URL."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.fixture
def top(pytestconfig):
    return pytestconfig.rootpath.resolve()


def test_every_relative_link_and_anchor_resolves(top):
    pages = [*top.glob("*.md"), *top.glob("bench/*.md"), *top.glob("docs/**/*.md")]
    found = [(page, *link) for page in pages for link in links(page)]
    assert found
    broken = [
        f"{page}: {target}#{anchor}"
        for page, target, anchor in found
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page(top):
    linked = {target for target, _ in links(top / "README.md")}
    assert set(top.glob("docs/**/*.md")) - linked == set()


def test_every_page_that_the_source_names_exists(top):
    files = [top / "pyproject.toml", *(file for name in SOURCE for file in (top / name).rglob("*"))]
    # Tests also make up files such as docs/a.md, whose names are a single letter.
    mention = re.compile(rb"(?<![\w/])docs/[\w/-]{2,}\.(?:md|png|svg)")
    named = {
        (file, path.decode())
        for file in files
        if file.is_file() and not {"__pycache__", "node_modules", ".work"} & set(file.parts)
        if file.suffix != ".so"
        for path in mention.findall(file.read_bytes())
    }
    assert named
    assert [(file, path) for file, path in named if not (top / path).exists()] == []
