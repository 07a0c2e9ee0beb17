"""Makes a crash end the process. Wine would start a debugger, and hang if that crashes too."""

import msvcrt

msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)
