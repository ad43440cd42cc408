"""Users' programs depend on the public names, signatures, op schemas and flags."""

import difflib

import public_surface


def test_the_public_surface_is_the_stored_one():
    stored = public_surface.STORED.read_text(encoding="utf-8").splitlines()
    found = public_surface.describe().splitlines()
    changes = "\n".join(difflib.unified_diff(stored, found, "stored", "found", lineterm=""))
    assert not changes, f"If old programs still work, run `make surface`.\n{changes}"
