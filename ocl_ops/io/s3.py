"""pyarrow's S3 file system, made to wait out an outage and to reach workers as it is here."""

import math
import os
import pickle
from functools import lru_cache
from typing import Any

import pyarrow.fs as pafs

from ocl_ops.errors import SettingError

PATIENCE_VARIABLE = "OCL_OPS_S3_PATIENCE"
_PATIENCE_SECONDS = 100
_FIRST_PAUSE_SECONDS = 0.025  # The AWS SDK's, which doubles with each attempt.
_KEY_VARIABLES = {
    "access_key": "AWS_ACCESS_KEY_ID",
    "secret_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
}
_answered: set[str] = set()


def patient(plain: pafs.S3FileSystem, path: str) -> pafs.S3FileSystem:
    """The same file system, with retries. A server that has never answered is refused at once."""
    [settings] = plain.__reduce__()[1]
    if (endpoint := settings["endpoint_override"]) not in _answered:
        try:
            plain.get_file_info(path)
        except OSError as error:
            if "NETWORK_CONNECTION" in str(error):
                raise SettingError(
                    f"Cannot reach s3://{path} at {endpoint or 'AWS'}: {error}. Check the address "
                    "and the network."
                ) from error
        _answered.add(endpoint)
    if not settings["access_key"] and os.environ.get(_KEY_VARIABLES["secret_key"]):
        # Workers do not inherit these variables from a driver that joins their cluster.
        settings |= {name: os.environ.get(variable) for name, variable in _KEY_VARIABLES.items()}
    # With a delayed open, a small file takes one request rather than three.
    settings |= {"allow_delayed_open": True, "connect_timeout": 5, "request_timeout": 30}
    return _connect(pickle.dumps(settings), _attempts())


def _attempts() -> int:
    given = os.environ.get(PATIENCE_VARIABLE, _PATIENCE_SECONDS)
    try:
        return math.ceil(math.log2(float(given) / _FIRST_PAUSE_SECONDS + 2))
    except (ValueError, OverflowError):
        raise SettingError(f"${PATIENCE_VARIABLE} must be seconds, not {given!r}.") from None


class _Patient(pafs.S3FileSystem):  # type: ignore[misc]
    """pyarrow's own pickling forgets the retries, and makes a new client for every task."""

    def __init__(self, settings: bytes, attempts: int) -> None:
        retries = pafs.AwsDefaultS3RetryStrategy(attempts)
        super().__init__(**pickle.loads(settings), retry_strategy=retries)
        self._arguments = settings, attempts

    def __reduce__(self) -> tuple[Any, ...]:
        return _connect, self._arguments


@lru_cache(16)
def _connect(settings: bytes, attempts: int) -> pafs.S3FileSystem:
    return _Patient(settings, attempts)
