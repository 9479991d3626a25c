import re
from pathlib import Path

import pytest
import torch

from cudnn_attn import sdpa

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_prints_what_its_comments_say(code, capsys):
    exec(code, {})
    expected = re.findall(r"^print\(.*\)  # (.*)$", code, re.M)
    assert expected
    assert capsys.readouterr().out.splitlines() == expected


def pictures():
    """Each one's options, and its rows. They stand side by side, four spaces or more apart."""
    for block in re.findall(
        r"```masks\n(.*?)```", (ROOT / "docs/batches.md").read_text("utf-8"), re.S
    ):
        lines = [re.split(" {4,}", line) for line in block.splitlines()]
        yield from ((options, rows) for options, *rows in zip(*lines, strict=True))


@pytest.mark.parametrize(("options", "rows"), list(pictures()), ids=lambda x: x if "=" in x else "")
def test_a_picture_shows_what_each_query_sees(options, rows):
    drawn = torch.tensor([[mark == "■" for mark in row.split()] for row in rows])
    q, k = (torch.zeros(1, 1, n, 1) for n in drawn.shape)
    v = torch.eye(drawn.shape[1])[None, None]
    weights = sdpa(q, k, v, layout="bhsd", **eval(f"dict({options})"))
    assert torch.equal(weights[0, 0] > 0, drawn)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings_that_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
