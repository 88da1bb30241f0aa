"""A command's output: DLLogger's format in a file and on a pipe, a progress bar, TensorBoard."""

from common.logging.log import Log
from common.logging.log_file import PARAMETER, SUMMARY_STEP, LogPosition
from common.logging.silence import silence_output

__all__ = ["PARAMETER", "SUMMARY_STEP", "Log", "LogPosition", "silence_output"]
