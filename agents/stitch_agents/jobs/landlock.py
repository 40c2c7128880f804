"""Runs a command with no network, and with writes confined to a folder: SCRATCH COMMAND...

Landlock and seccomp need neither privileges nor user namespaces, which Ubuntu 24.04 and Docker
deny to bubblewrap. A process can also confine itself. This file runs as a script, and imports
nothing of Stitch's.
"""

import ctypes
import errno
import glob
import os
import socket
import struct
import sys

import pyseccomp as seccomp

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_LEAST_VERSION = 3
"""Linux 6.2. Before that, any file could be truncated."""
_SCOPES_VERSION, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 0b11
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_FOLDER = 0b11_1111_1111 << 4
"""Removing, making and moving entries of every kind."""
_MAKE_DEVICE = 1 << 6 | 1 << 11
_SOCKET_TYPE = 0xF

_DENIED = (
    *("connect", "io_uring_setup", "ptrace", "process_vm_writev", "bpf"),
    *("init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "reboot"),
    *("chown", "fchown", "lchown", "fchownat"),
    *(f"{form}{change}xattr" for form in ("", "l", "f") for change in ("set", "remove")),
)
_IGNORED = ("chmod", "fchmod", "fchmodat", "fchmodat2")
"""Landlock does not cover these, and linkers and file copies fail if they do."""

_libc = ctypes.CDLL(None, use_errno=True)


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    if (result := int(_libc.syscall(ctypes.c_long(number), *words))) < 0:
        raise OSError(ctypes.get_errno(), "Landlock refused")
    return result


def _confine_writes(scratch: str) -> None:
    if (version := _call(_CREATE_RULESET, None, 0, _ASK_VERSION)) < _LEAST_VERSION:
        raise OSError(errno.ENOSYS, "Landlock is too old")
    handled = _WRITE_FILE | _TRUNCATE | _CHANGE_FOLDER
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= _SCOPES_VERSION else 0
    attributes = struct.pack("=QQQ", handled, 0, scopes)
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    # CUDA does not start unless it can name its threads, through /proc/self/task.
    files = ["/dev/null", "/proc/self/task", *glob.glob("/dev/nvidia*"), *glob.glob("/dev/dxg")]
    allowed = dict.fromkeys(files, _WRITE_FILE | _TRUNCATE) | {scratch: handled & ~_MAKE_DEVICE}
    for path, access in allowed.items():
        rule = struct.pack("=Qi", access, os.open(path, os.O_PATH))
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    _call(_RESTRICT_SELF, ruleset, 0)


def _filter_system_calls() -> None:
    """CUDA listens on a Unix socket of its own, so one can be made, but it reaches no other."""
    rules, refuse = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.ERRNO(errno.EPERM)
    rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
    for name in ("socket", "socketpair"):  # a datagram needs no connection
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            rules.add_rule(refuse, name, seccomp.Arg(1, seccomp.MASKED_EQ, _SOCKET_TYPE, kind))
    for action, names in ((refuse, _DENIED), (seccomp.ERRNO(0), _IGNORED)):
        for number in (seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) for name in names):
            if number >= 0:  # not every processor has each
                rules.add_rule(action, number)
    rules.load()  # which also gives up new privileges, as Landlock demands


def stops_signals() -> bool:
    """From Linux 6.12, a confined process can signal none outside, as under bubblewrap."""
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) >= _SCOPES_VERSION
    except OSError:
        return False


def confine(scratch: str) -> None:
    """For good, with all that it starts. It must have no other thread yet."""
    _filter_system_calls()
    _confine_writes(scratch)


if __name__ == "__main__":
    confine(sys.argv[1])
    os.execvp(sys.argv[2], sys.argv[2:])
