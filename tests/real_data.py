"""Public configs, chat templates and KTransformers rule files, kept beside the checkout."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("KTSERVE_TEST_DATA") or Path(__file__).parents[2] / "shared/data")
needs_real_data = pytest.mark.skipif(not DATA.is_dir(), reason="set KTSERVE_TEST_DATA")


def names_in(folder):
    return sorted(file.stem for file in (DATA / folder).glob("*")) or ["absent"]
