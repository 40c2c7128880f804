"""The built extension and the real server, in a real VS Code. `make editors vsix` provides them.

Screenshots go to the folder that STITCH_SCREENSHOTS names.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from editing import descendants_with, require
from helpers import ROOT, line_with, printed, write, write_package

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

PREFIX, VSIX = ROOT / ".tools/conda", ROOT / "client-vscode/dist/stitch.vsix"
CAPTURES = ROOT / "tests/profiles/captures"
PASSED = re.compile("checked on the CPU|verified")
KEY = f"scripted-{os.getpid()}"
PATIENCE_MS = 240_000
SETTINGS = {
    "workbench.startupEditor": "none",
    "workbench.colorTheme": "Default Dark Modern",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.activityBar.location": "hidden",
    "chat.disableAIFeatures": True,
    "editor.minimap.enabled": False,
    "editor.stickyScroll.enabled": False,
    "editor.editContext": False,
    "extensions.ignoreRecommendations": True,
    "editor.fontSize": 13,
    "files.autoSave": "off",
    "git.enabled": False,
    "stitch.onSave": "verify",
}


@contextmanager
def code_server(home):
    """Its address. The extension host outlives the browser, so the whole group is ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PREFIX / "bin/node", PREFIX / "share/code-server/out/node/entry.js"]
    command += ["--user-data-dir", home / "data", "--extensions-dir", home / "extensions"]
    folders = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"), str(home))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI", "STITCH_M"))}
    environment = inherited | folders | {"EXTENSIONS_GALLERY": "{}"}
    subprocess.run([*command, "--install-extension", VSIX], env=environment, check=True)
    command += ["--bind-addr", f"127.0.0.1:{port}", "--auth", "none", "--disable-proxy"]
    command += ["--disable-telemetry", "--disable-update-check"]
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Window:
    def __init__(self, page):
        self.page = page
        self.status = page.locator(".statusbar-item", has_text="Stitch:").last

    def screenshot(self, name):
        if folder := os.environ.get("STITCH_SCREENSHOTS"):
            self.page.mouse.move(0, 0)
            self.page.wait_for_timeout(1000)
            self.page.screenshot(path=Path(folder, f"{name}.png"))

    def pick(self, text, row=None):
        box = self.page.locator(".quick-input-box input")
        self.page.keyboard.press("F1")
        try:
            box.fill(text, timeout=20_000)
        except playwright.TimeoutError:  # a view that takes the focus late closes the box
            self.page.keyboard.press("F1")
            box.fill(text)
        if row:
            expect(self.page.locator(".quick-input-list .focused")).to_contain_text(row)
        self.page.keyboard.press("Enter")

    def command(self, title):
        self.pick(f">{title}", title)

    def act(self, title):
        """VS Code drops a slow answer to the key when it asks for the light bulb meanwhile."""
        focused = self.page.locator(".action-widget .focused")

        def opens():
            self.page.keyboard.press("Control+.")
            with suppress(playwright.TimeoutError):
                focused.wait_for(timeout=5000)
            return focused.is_visible()

        self.wait_for(opens)
        expect(focused).to_contain_text(title)
        self.page.keyboard.press("Enter")

    def pane(self, path):
        return self.page.locator(f'.editor-instance .monaco-editor[data-uri$="/{path.name}"]')

    def tab(self, name):
        return self.page.locator(f'.tab[data-resource-name="{name}"]')

    def lens(self, path):
        return self.pane(path).locator(".codelens-decoration")

    def go_to(self, path, text):
        self.tab(path.name).click()
        line = line_with(path, text)
        column = path.read_text().split("\n")[line - 1].index(text) + 1
        self.pick(f":{line}:{column}", f"line {line}")

    def overtype(self, path, old, new):
        self.go_to(path, old)
        for _ in old:
            self.page.keyboard.press("Shift+ArrowRight")
        self.page.keyboard.insert_text(new)
        self.page.keyboard.press("Control+s")

    def problem(self, words, line):
        rows = self.page.locator(".markers-panel .monaco-list-row", has_text=words)
        return rows.filter(has_text=f"[Ln {line},").first

    def notice(self, words):
        return self.page.locator(".notification-list-item", has_text=words)

    def answer(self, question, choice):
        dialog = self.page.locator(".monaco-dialog-box", has_text=question)
        expect(dialog).to_be_visible()
        self.screenshot(choice)
        dialog.get_by_role("button", name=choice).click()

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not condition():
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(200)


def choose_an_interpreter(window):
    page = window.page
    page.get_by_role("button", name="Yes, I trust the authors").click()
    expect(window.notice("Stitch is not installed")).to_contain_text("-m pip install .")
    expect(window.status).to_contain_text("not running, not installed")
    window.screenshot("absent")
    environment = Path(sys.executable).parent.parent
    for problem, path in (("not installed", "/typo/python"), ("no such file", environment)):
        window.notice(problem).get_by_role("button", name="Choose Another Python").click()
        page.locator(".quick-input-box input").fill(str(path))
        page.keyboard.press("Enter")
    window.command("View: Toggle Primary Side Bar Visibility")


def go_from_a_script_to_cuda(window, source, script):
    page, cuda = window.page, source.with_name("layers_Block_cuda.cu")
    expect(window.lens(source)).to_contain_text("Stitch to CUDA")
    window.go_to(source, "class Block")
    page.keyboard.insert_text("\n")  # the action must save this
    window.go_to(source, "hidden = ")
    window.act("Stitch to CUDA")
    before = printed(script)
    window.answer("has no example inputs", "Run predict.py")
    window.answer("float32[batch, length, 32]", "Insert them")
    expect(window.lens(cuda)).to_contain_text(PASSED)
    assert "\n\n\n\nclass Block" in source.read_text()
    window.wait_for(lambda: "swap(encoder)" in script.read_text())
    assert printed(script, STITCH_STRICT="1") == pytest.approx(before, abs=0.002)


def edit_and_stitch_again(window, source):
    page, cuda = window.page, source.with_name("layers_Block_cuda.cu")
    window.command("View: Focus Problems")
    expect(page.locator(".markers-panel")).to_be_visible()
    window.overtype(cuda, "rsqrt(sum", "sqrtf(sum")
    expect(window.status).to_contain_text("wrong result")
    expect(window.problem("first to diverge", line_with(cuda, 'step("norm"'))).to_be_visible()
    expect(window.problem("this kernel", line_with(cuda, "void layer_norm"))).to_be_visible()
    expect(window.pane(source).locator(".squiggly-error")).to_have_count(1)
    window.screenshot("broken")
    window.overtype(cuda, "sqrtf(sum", "1.0f / sqrtf(sum")
    expect(window.status).to_contain_text(PASSED)
    expect(page.locator(".markers-panel")).to_contain_text("No problems")

    window.overtype(source, "tanh", "erf")
    expect(window.problem("out of date", line_with(source, "class Block"))).to_be_visible()
    expect(page.locator(".markers-panel .marker-message-details-container")).to_have_count(1)
    window.screenshot("outdated")
    window.go_to(source, "class Block")
    window.act("Stitch again")
    expect(window.notice("carried over")).to_contain_text("layer_norm_kernel")
    assert "1.0f / sqrtf(" in cuda.read_text() and "erf(" in cuda.read_text()
    window.screenshot("carried")


def load_a_profile(window, source):
    """Onto the very pair that was recorded."""
    page, cuda = window.page, source.with_name("gated_mlp_cuda.cu")
    for earlier, path in (("layers_Block_cuda.cu", cuda), ("layers.py", source)):
        window.tab(earlier).click()
        window.pick(str(path), path.name)
        expect(window.lens(path)).to_contain_text("Profile")
        window.command("View: Close Other Editors in Group")
    window.command("Stitch: Load a Recorded Profile")
    page.locator(".quick-input-list .monaco-list-row", has_text="gated_mlp.sqlite").click()
    expect(window.problem("launch-gap", line_with(source, "normed = "))).to_be_visible()
    expect(window.pane(source).locator(".view-line", has_text="self.down(")).to_contain_text("µs")
    # Before the focus moves, since VS Code then drops a refresh of the lenses that is still due.
    expect(window.lens(source)).to_contain_text("Report")
    window.command("Notifications: Clear All Notifications")
    window.go_to(cuda, 'step("gate"')
    expect(window.problem("Step gate", line_with(cuda, 'step("gate"'))).to_be_visible()
    window.screenshot("hotspots")

    window.go_to(source, "self.gate(normed)")
    window.command("Show or Focus Hover")
    expect(page.locator(".monaco-hover", has_text="Shapes")).to_contain_text("silu_mul_kernel")
    window.screenshot("hover")
    page.keyboard.press("Escape")
    window.lens(source).locator("a", has_text="Report").click()
    report = page.frame_locator("iframe.webview").frame_locator("#active-frame")
    expect(report.locator("body")).to_contain_text("silu_mul_kernel")
    page.set_viewport_size({"width": 1152, "height": 1600})  # two groups of 576
    advice = report.locator(".ranked td:last-child").first
    window.wait_for(lambda: 500 < advice.bounding_box()["width"] < 576)
    window.screenshot("report")

    advice.click()
    window.command("Stitch: Load a Recorded Profile")
    page.locator(".quick-input-list .monaco-list-row", has_text="generate.json.gz").click()
    expect(window.notice("Warm-up is left out")).not_to_contain_text("--keep-warm-up")


def set_a_key(window, home):
    window.command("Stitch: Set the API Key")
    window.page.locator(".quick-input-box input[type=password]").fill(KEY)
    window.page.keyboard.press("Enter")
    window.wait_for(lambda: descendants_with("environ", f"OPENAI_API_KEY={KEY}"))
    assert descendants_with("environ", "STITCH_MODEL=the-workspaces") == []
    assert all(KEY not in file.read_text() for file in home.rglob("settings.json"))


def change_the_endpoint(window, home, settings):
    """No model is named, so nothing is sent there."""
    url = "http://127.0.0.1:1/v1"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"stitch.baseUrl": url}))
    window.wait_for(lambda: descendants_with("environ", f"OPENAI_BASE_URL={url}"))
    (log,) = home.rglob("Stitch.log")
    assert "[error]" not in log.read_text() and window.notice("failed").count() == 0


def test_from_a_script_to_cuda_with_edits_that_last(tmp_path):
    chromium = shutil.which("chromium")
    require(chromium and VSIX.exists() and PREFIX.exists(), "chromium, and `make editors vsix`")
    project, home = tmp_path / "project", tmp_path / "home"
    source, script = write_package(project)
    write(project / ".vscode/settings.json", '{"stitch.model": "the-workspaces"}')
    for recorded in (*CAPTURES.glob("gated_mlp*"), CAPTURES / "generate.json.gz"):
        shutil.copy(recorded, project)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "bare"], check=True)
    bare = write(home / "python", f'#!/bin/sh\nexec {home}/bare/bin/python -I "$@"\n')
    bare.chmod(0o755)
    write(home / "data/User/settings.json", json.dumps(SETTINGS))
    first = json.dumps({"stitch.interpreter": str(bare)})
    settings = write(home / "data/Machine/settings.json", first)

    with code_server(home) as address, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        window = Window(browser.new_page(viewport={"width": 1920, "height": 1000}))
        window.page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        payload = json.dumps([["openFile", f"vscode-remote://{address}{source}"]])
        window.page.goto(f"http://{address}/?{urlencode({'folder': project, 'payload': payload})}")
        try:
            choose_an_interpreter(window)
            go_from_a_script_to_cuda(window, source, script)
            edit_and_stitch_again(window, source)
            load_a_profile(window, project / "gated_mlp.py")
            change_the_endpoint(window, home, settings)
            set_a_key(window, home)
        except BaseException:
            window.screenshot("failure")
            raise
        finally:
            browser.close()
