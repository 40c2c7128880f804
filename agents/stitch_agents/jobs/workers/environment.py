"""The environment that workers get. Profilers record it, and candidates can read it."""

import os
import re

_KEPT = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|CC|CXX|CPATH|MAX_JOBS|VIRTUAL_ENV|CONDA_PREFIX"
    r"|(LD_)?LIBRARY_PATH|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE"
    r"|(LC|XDG|CUDA|CUDNN|CUBLAS|NVIDIA|NVCC|TRITON|OMP|MKL|OPENBLAS|HF|STITCH)_.*"
    r"|(PYTHON|TORCH|PYTORCH).*"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def scrubbed() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if _KEPT.fullmatch(k) and not is_secret(k)}
