"""The `kjit` command."""

import signal
import sys

from kjit import _core, _ranks
from kjit._language import Language


def main() -> int:
    # Python's handlers would not run until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    status = _core.main(sys.argv[1:], Language())
    _ranks.leave_launch()
    return status


if __name__ == "__main__":
    sys.exit(main())
