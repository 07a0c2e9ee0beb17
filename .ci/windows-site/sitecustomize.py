"""Makes a crash end the process. Wine would start a debugger, and hang if the heap is damaged."""

import ctypes

ctypes.WinDLL("kernel32").SetUnhandledExceptionFilter(ctypes.CDLL("ucrtbase").abort)
