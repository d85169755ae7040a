"""Drives notebooks in a real JupyterLab, in the system's Chromium. Tests use the `lab` fixture: `with lab.open(...)`."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook
from playwright.sync_api import expect, sync_playwright

NBS = Path(__file__).parent.parent / "nbs"
PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


def find_chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The widget tests need Chromium on the PATH.")
    return found


@contextmanager
def jupyter_lab(folder):
    """A `Lab` on the loopback interface, which keeps its notebooks and settings in `folder`."""
    chromium, token = find_chromium(), secrets.token_hex(16)
    environment = {key: value for key, value in os.environ.items() if key not in ("MPLBACKEND", "IN_TEST")}
    environment |= {"JUPYTER_TOKEN": token, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for name in ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]:
        environment[name] = str(folder / name)
    (folder / "root").mkdir()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LanguageServerManager.autodetect=False"]
    (pages := folder / "JUPYTER_CONFIG_DIR" / "labconfig").mkdir(parents=True)
    (pages / "page_config.json").write_text('{"buildCheck": false}')  # the check starts Node.js
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder / "root", env=environment, stdout=log, stderr=log)
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            while not list(folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*.html")):  # written after the JSON file
                assert server.poll() is None, (folder / "server.log").read_text()
                time.sleep(0.1)
            port = json.loads(next(folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")).read_text())["port"]
            yield Lab(browser, f"http://127.0.0.1:{port}", token, folder / "root")
    finally:
        server.terminate()
        server.wait()


class Lab:
    def __init__(self, browser, url, token, root):
        self.browser, self.url, self.token, self.root = browser, url, token, root

    @contextmanager
    def open(self, name, **parameters):
        """A copy of `nbs/<name>.ipynb` with these parameters, after Run All. Any error until it closes fails the test."""
        parameters = json.loads(json.dumps(parameters, default=str))
        unique = f"{name}-{secrets.token_hex(3)}"
        copy = parameterize_notebook(load_notebook_node(str(NBS / f"{name}.ipynb")), parameters)
        nbformat.write(copy, self.root / f"{unique}.ipynb")
        notebook = Notebook(self.browser.new_page(viewport={"width": 1300, "height": 1700}))
        try:
            notebook.page.goto(f"{self.url}/lab/workspaces/{unique}/tree/{unique}.ipynb?token={self.token}")
            notebook.run_all()
            yield notebook
            notebook.settle()
        finally:
            notebook.page.evaluate("window.jupyterapp?.serviceManager.sessions.shutdownAll()")
            notebook.page.close()


class Notebook:
    """An open notebook. `page` is playwright's."""

    def __init__(self, page):
        self.page, self.errors = page, []
        page.set_default_timeout(PATIENCE_MS)
        page.on("websocket", lambda socket: socket.on("framereceived", self._note_kernel_error))
        page.on("pageerror", self._note_script_error)

    def _note_kernel_error(self, frame):
        """Exceptions in cells and in callbacks alike reach the browser as messages of type `error`."""
        text = frame if isinstance(frame, str) else frame.decode(errors="replace")
        if re.search(r'"msg_type":\s*"error"', text):
            self.errors.append(re.sub(r"\\u001b\[[\d;]*m", "", text[text.find('"traceback"') :]).replace("\\n", "\n"))

    def _note_script_error(self, error):
        if "blob:" in (error.stack or ""):  # where anywidget loads a widget's script from
            self.errors.append(error.stack)

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def run_all(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status == 'idle'")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")
        self.command("notebook:run-all-cells")
        self.settle()

    def settle(self):
        """Wait until the kernel has dealt with all that was sent to it, and fail if anything raised."""
        self.page.evaluate("""async () => {
            const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
            await kernel.requestExecute({code: "", silent: true}).done;
        }""")
        assert not self.errors, "\n".join(self.errors)

    def upload(self, button, *paths):
        """Send files through the upload button whose label holds `button`."""
        with self.page.expect_file_chooser() as chooser:
            self.page.locator(".widget-upload", has_text=button).click()
        chooser.value.set_files(paths)

    def expect_message(self, text):
        """Wait for a `Message` that holds `text`."""
        expect(self.page.locator(".spatial-vap-message", has_text=text).first).to_be_visible()

    def theme(self, name):
        """Switch to "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def screenshot(self, path, selector=".jp-OutputArea-output > .jupyter-widgets"):
        """Save a picture of the first widget."""
        self.page.locator(selector).first.screenshot(path=path)
