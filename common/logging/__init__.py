"""A command's output: DLLogger's format in a file and on a pipe, a progress bar, TensorBoard."""

from common.logging.log import Log
from common.logging.log_file import PARAMETER, LogPosition
from common.logging.silence import silence_output

__all__ = ["PARAMETER", "Log", "LogPosition", "silence_output"]
