"""Only what is named ``internals`` touches Lightning's loops and torch's private tables."""

import re
from pathlib import Path

import lightning_unlearn

PACKAGE = Path(lightning_unlearn.__file__).parent
PRIVATE = re.compile(
    r"\.fit_loop\b|\._[a-z]+_connector\b|\b(torch|lightning)(\.\w+)*\._[a-zA-Z]"
    r"|((?<!self)\.|\")_(orig_mod|buffers|modules|get_iterator|forward_pre_hooks|state_dict_hooks"
    r"|non_persistent_buffers_set|run_sanity_check|data_source)\b"
)


def test_private_parts_are_touched_only_in_internals():
    touches = [
        f"{path.relative_to(PACKAGE)}: {found[0]}"
        for path in PACKAGE.rglob("*.py")
        if "internals" not in (path.stem, path.parent.name)
        for found in PRIVATE.finditer(path.read_text())
    ]
    assert touches == []
