"""Whether paging sees every access. `every_access.py` runs the cases, and can be run by itself."""

import subprocess
import sys
from pathlib import Path

import every_access
import pytest
from every_access import PASSES, read_verdicts

pytestmark = pytest.mark.alone
MUST_FAULT = "hidden_pointer_that_must_fault"


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("every_access")
    subprocess.run([sys.executable, every_access.__file__, "--folder", folder], check=True)
    return folder


def test_programs_give_the_same_bits(folder: Path) -> None:
    verdicts = [it for it in read_verdicts(folder, "whole_programs") if it["name"] != MUST_FAULT]
    assert [it for it in verdicts if it["verdict"] not in PASSES or it["fetched"] == 0] == []
    assert len(verdicts) >= 15


def test_an_access_that_cannot_be_seen_faults(folder: Path) -> None:
    verdicts = read_verdicts(folder, "whole_programs")
    assert [it["verdict"] for it in verdicts if it["name"] == MUST_FAULT] == ["faults"]


def test_pytorchs_operator_samples_give_the_same_results(folder: Path) -> None:
    verdicts = read_verdicts(folder, "operator_samples")
    assert [it for it in verdicts if it["verdict"] not in (*PASSES, "fails without restow")] == []
    assert len({it["name"] for it in verdicts if it["fetched"] > 0}) > 500
