import sys

from . import failures

failed = failures(*sys.argv[1:])
print(f"Failed: {' '.join(failed)}" if failed else "Passed")
sys.exit(bool(failed))
