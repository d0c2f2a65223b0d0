"""How a script ends: with an exit code and, for a mistake that the user can mend, one line."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from ocl_ops.errors import OclOpsError, SettingError, StoreError

_CODES = {SettingError: 2, StoreError: 3}


def run_script(main: Callable[[], int | None], *, coded: bool = False) -> NoReturn:
    """Exit with what `main` gives. A mistake gives 1 or, if `coded`, a code for its kind."""
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    try:
        code = main()
    except BrokenPipeError:  # As with `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141  # As a shell reports SIGPIPE. The work may be unfinished, so it is not 0.
    except (OclOpsError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        code = next((n for kind, n in _CODES.items() if coded and isinstance(error, kind)), 1)
    except KeyboardInterrupt:
        code = 130
    sys.exit(code or 0)
