"""Diagnostics. Warnings reach standard error unless the program sets logging up otherwise."""

import logging

from ocl_ops.errors import printable

logger = logging.getLogger("ocl_ops")


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logger.addFilter(_escape)
