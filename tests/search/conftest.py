import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from search import synthetic


@pytest.fixture
def small():
    return synthetic.Index(synthetic.vectors(300, 16), chunks=4)


@pytest.fixture
def prefix(small, tmp_path):
    return small.write(tmp_path / "ann")


@pytest.fixture
def queries():
    return synthetic.vectors(20, 16, seed=1)


@pytest.fixture
def command(tmp_path):
    """Runs `gpusluice search` in the test's folder."""
    program = os.environ.get("GPUSLUICE") or shutil.which("gpusluice", path=Path(sys.executable).parent) or "gpusluice"
    return lambda words: subprocess.run(
        [program, "search", *words.split()], cwd=tmp_path, capture_output=True, text=True
    )
