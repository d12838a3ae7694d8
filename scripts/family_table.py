"""Which promises hold for which family of models? It prints the table of docs/models.md.

python scripts/family_table.py [FAMILY ...]
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import families
import transformers


def row(family: str) -> tuple[str, ...]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            held, model = families.promises(family, folder)
        except Exception as error:
            return (f"fails: {type(error).__name__}: {error}"[:300],)
    broken = [name for name, holds in held.items() if not holds]
    checks = "all but " + ", ".join(broken) if broken else "all"
    if not model.network.pads:
        start = "in a pass of its own"
    elif model.takes_rows:
        start = "at any step"
    else:
        start = "when the whole batch has ended"
    return checks, start, "in the cache" if model.rolls_back else "from a saved state"


def main() -> None:
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    alike = defaultdict(list)
    for family in sys.argv[1:] or families.FAMILIES:
        alike[cells := row(family)].append(f"`{family}`")
        print(family, *cells, file=sys.stderr)
    print("| Families | Checks that pass | A waiting text starts | A wrong guess is undone |\n|---|---|---|---|")
    for cells, names in alike.items():
        print("| " + " | ".join((", ".join(names), *cells)) + " |")


if __name__ == "__main__":
    main()
