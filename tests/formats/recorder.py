"""What the release's process runs, in the folder that has the release's code.

For each project it writes ``NAME/``, which is what ``make`` left, and ``NAME.json``, which is what
the release itself then made of that.
"""

import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import lightning_unlearn
from tests.formats.projects import COMMITTED, LIVE

NOT_COMMITTED = ["*.lock", "*.pem"]


def record(project, kept, work, ignored):
    work.mkdir(parents=True)
    with chdir(work):
        project.make()
        shutil.copytree(".", kept, ignore=shutil.ignore_patterns(*ignored))
        expected = project.resume()
    kept.with_suffix(".json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(work)


def main(group, folder, *names):
    assert Path(lightning_unlearn.__file__).is_relative_to(Path.cwd()), "This is not the release."
    if group == "committed":
        projects, work, ignored = COMMITTED, Path("work").resolve(), NOT_COMMITTED
    else:
        projects, work, ignored = LIVE, Path(folder, "work"), []
    for name in names or projects:
        record(projects[name], Path(folder, name), work, ignored)


if __name__ == "__main__":
    main(*sys.argv[1:])
