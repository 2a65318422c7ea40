import uuid
from pathlib import Path

import pytest

import submission
from mxfp4_mm import _project


@pytest.fixture
def load_entry():
    """Load a new instance of submission.py, which has built and tuned nothing."""

    def load():
        return _project.load_file(Path(submission.__file__), f"entry_{uuid.uuid4().hex}")

    return load
