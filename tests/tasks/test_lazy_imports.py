import re
import subprocess
import sys
from pathlib import Path

import substrate


def test_no_thread_has_to_import_a_part_of_numpy():
    """`np.unique` and `np.median` use `np.ma`."""
    sources = (path.read_text() for path in Path(substrate.__file__).parent.rglob("*.py"))
    used = {"ma", *(name for source in sources for name in re.findall(r"\bnp\.(\w+)", source))}
    code = "import numpy, substrate.tasks.resources; print(*vars(numpy))"
    assert used - set(subprocess.check_output([sys.executable, "-c", code], text=True).split()) == set()
