"""A result in words, the same in the terminal and in the editor."""

import re

from stitch_agents.jobs import EditedSteps, Result, Status

_IN_THE_EDITOR = {
    r"`stitch run`": "Stitch to CUDA",
    r"`--precision fast`": 'stitch.precision set to "fast"',
    r"pass that file here with `--from`": "load that file here as a recorded profile",
    r"(Saves at most \S+ \S+) ": "\\1\n",  # a list of problems cuts a long line off
    r", with --submodule| \(`--kernels N`\)": "",
    r" (Or pass --inputs|Pass --force|Repeat it with --seed|`--keep-warm-up`).*?\.": "",
    r" STITCH_STRICT is set\.": "",
}


def for_editor(message: str) -> str:
    """With the editor's own ways in place of the command line's."""
    for pattern, words in _IN_THE_EDITOR.items():
        message = re.sub(pattern, words, message)
    return message


def is_out_of_date(result: Result) -> bool:
    return any(finding.code == "stale-pair" for finding in result.findings)


def verdict(result: Result) -> str:
    if is_out_of_date(result):
        return "Out of date"
    if result.status == Status.BAD_INPUT:
        return "Not checked"
    word = {Status.CORRECT: "Correct", Status.WRONG: "Wrong", Status.UNDECIDED: "Undecided"}[
        result.status
    ]
    if any(finding.code == "build-error" for finding in result.findings):
        return "Failed to build"
    return f"{word} on {result.gpu or 'the CPU'}" if result.trials else word


def accuracy(result: Result) -> str | None:
    if result.error is None or result.bound is None:
        return None
    steps = f"; {result.steps_checked} steps also checked alone" if result.steps_checked else ""
    worst = (
        f"the worst of {result.trials} trials"
        if result.correct
        else f"after {result.trials} trials"
    )
    tolerance = f"a {result.precision} tolerance of {result.bound:.1e}"
    return f"{result.error:.1e} against {tolerance}, {worst}{steps}"


def speed(result: Result) -> str | None:
    timing = result.timing
    if timing is None:
        is_host = result.correct and result.device == "host"
        return (
            "not measured: there is no GPU here, so the kernels ran on the CPU" if is_host else None
        )
    peer = "eager PyTorch" + " under autocast" * (result.precision == "fast")
    change = "no change" if timing.change == "no change" else f"{timing.speedup:.2f}x"
    change += ", which is slower" * (timing.change == "slower")
    return (
        f"{timing.ms:.3f} ms ± {timing.spread_ms / 2:.3f} against {timing.reference_ms:.3f} ms "
        f"± {timing.reference_spread_ms / 2:.3f} for {peer}: {change}"
        + " (unreliable: another program was using the GPU)"
        * (not timing.reliable)
    )


def _steps(steps: EditedSteps) -> str:
    first, *others = steps.ids
    return f"{first} and {len(others)} more" if others else first


def _microseconds(steps: EditedSteps) -> str:
    was = f", was {steps.was_us:.1f}" if steps.was_us else ""
    return f": {steps.us:.1f} µs{' in all' * (len(steps.ids) > 1)}{was}" if steps.us else ""


def step_time(steps: EditedSteps) -> str:
    """Such as "fc1: 12.1 µs, was 17.4"."""
    return _steps(steps) + _microseconds(steps)


def edited(steps: EditedSteps) -> str:
    return f"{_steps(steps)} passed a first trial{_microseconds(steps)}"


def brief(result: Result) -> str:
    """Of a pass, such as "verified, 3.1x eager, H100"."""
    if result.device == "host":
        return "checked on the CPU"
    gpu = re.sub(r"^(NVIDIA |Tesla |GeForce )+|[ -](SXM|PCI|NVL|\d+GB).*", "", result.gpu or "GPU")
    if (timing := result.timing) is None:
        return f"verified, {gpu}"
    if not timing.reliable:
        return f"verified, timing unreliable on a busy {gpu}"
    speed = "as fast as" if timing.change == "no change" else f"{timing.speedup:.1f}x"
    if timing.change == "slower":
        speed = f"but slower: {timing.speedup:.2f}x"
    return f"verified, {speed} eager{' autocast' * (result.precision == 'fast')}, {gpu}"
