"""Reading the examples of the manual, so that tests run them as they are written."""

import re

from harness.process import CHECKOUT


def blocks_of(page, language):
    """The text of each of the page's fenced blocks in that language."""
    text = (CHECKOUT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
