"""The `kjit` command."""

import signal
import sys

from kjit import _commands, _core, _ranks


def main() -> int:
    # Python's handlers would not run until a native command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    parsed = _core.parse(sys.argv[1:])
    if isinstance(parsed, int):
        return parsed
    try:
        return _commands.run(parsed)
    except Exception as error:
        print(f"kjit: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError | OSError) else 1
    finally:
        _ranks.leave_launch()


if __name__ == "__main__":
    sys.exit(main())
