"""Every link in the manual has a target, and the manual mentions every public name."""

import re

import hwcfg
from hwcfg._preflight.comparison.traits import TRAITS
from support.manual import PAGES


def anchors(text):
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_has_a_target():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path.name, file)
            assert not anchor or anchor in anchors(PAGES[target]), (path.name, anchor)


def test_every_public_name_is_documented():
    names = [
        name for part in (hwcfg, hwcfg.device, hwcfg.report, hwcfg.specs) for name in part.__all__
    ]
    words = set(re.findall(r"[\w-]+", " ".join(PAGES.values())))
    assert [name for name in (*names, *TRAITS) if name not in words] == []
