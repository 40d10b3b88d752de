"""What the releases promise. A line of the fixture may be extended or added, and never removed."""

from pathlib import Path

from tests.support import reference


def test_the_public_names_signatures_and_flags_are_those_on_record():
    promised = (Path(__file__).parent / "fixtures" / "surface.txt").read_text().splitlines()
    found = reference.surface()
    assert [line for line in promised if line not in found] == [], "These promises are broken."
    assert [line for line in found if line not in promised] == [], "Record these, or hide them."
