"""Real JupyterLab in Chromium.

from tests.support.browser import browser, lab  # noqa: F401  (fixtures)

def test_something(lab):
    notebook = lab.open(["print(6 * 7)"])
    notebook.run(0)
    expect(notebook.output(0)).to_contain_text("42")
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request

import nbformat
import pytest

from tests.support.slow_link import SlowLink

PATIENCE = 60_000  # milliseconds
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # so that cells off the screen are in the page
}


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def open_browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        yield chromium
        chromium.close()


class Lab:
    """A JupyterLab server on loopback, with its own settings, that serves the folder `root`.

    Pages reach it over a slow link, at `url`. The tests' own calls of `api` go to it directly.
    """

    def __init__(self, browser, folder, env=None, viewport=(1280, 900), scale=1):
        self.root = folder / "notebooks"
        self.root.mkdir(parents=True, exist_ok=True)
        self.errors = []  # uncaught exceptions of every page
        self._token = secrets.token_hex(16)
        self._numbers = itertools.count(1)
        for name, values in _SETTINGS.items():
            path = folder / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        private = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        }
        options = {
            "ServerApp.ip": "127.0.0.1",
            "ServerApp.port": 0,
            "ServerApp.root_dir": self.root,
            "IdentityProvider.token": self._token,
            "LabApp.expose_app_in_browser": True,
            "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "LabApp.news_url": "",
            "LabApp.extension_manager": "readonly",
            "LanguageServerManager.autodetect": False,
        }
        self.log = folder / "server.log"
        with open(self.log, "w") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
                + [f"--{name}={value}" for name, value in options.items()],
                env={
                    **os.environ,
                    **{name: str(folder / part) for name, part in private.items()},
                    **(env or {}),
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self._await_server(folder / "runtime" / f"jpserver-{self._server.pid}.json")
            size = dict(zip(("width", "height"), viewport))
            self.context = browser.new_context(viewport=size, device_scale_factor=scale)
        except BaseException:
            self._stop_server()
            raise
        self._link = SlowLink(self._port)
        self.url = f"http://127.0.0.1:{self._link.port}/"
        self.context.set_default_timeout(PATIENCE)
        self.context.on("weberror", lambda error: self.errors.append(str(error.error)))

    def open(self, cells=None, name=None, kernel=True):
        """Open a new notebook with these code cells, or with no `cells` the one called `name`."""
        name = name or f"notebook{next(self._numbers)}.ipynb"
        if cells is not None:
            spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
            content = [nbformat.v4.new_code_cell(source) for source in cells]
            nbformat.write(
                nbformat.v4.new_notebook(cells=content, metadata={"kernelspec": spec}), self.root / name
            )
        page = self.context.new_page()
        page.goto(f"{self.url}lab/workspaces/w{next(self._numbers)}?token={self._token}")
        page.wait_for_function("window.jupyterapp !== undefined")
        page.evaluate(
            """async ([path, kernel]) => {
                await jupyterapp.restored;
                jupyterapp.shell.collapseLeft();
                const kernelPreference = kernel ? {} : {shouldStart: false, shouldReuse: false};
                const args = {path, factory: "Notebook", kernelPreference};
                await jupyterapp.commands.execute("docmanager:open", args);
            }""",
            [name, kernel],
        )
        return Notebook(page, self.root / name, kernel)

    def api(self, path, method="GET"):
        address = f"http://127.0.0.1:{self._port}/api/{path}?token={self._token}"
        request = urllib.request.Request(address, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.loads(reply.read() or "null")

    def stop_kernels(self):
        for session in self.api("sessions"):
            self.api(f"sessions/{session['id']}", "DELETE")

    def close(self):
        try:
            self.context.close()
        finally:
            self._link.close()
            self._stop_server()

    def _stop_server(self):
        self._server.terminate()
        try:
            self._server.wait(30)
        except subprocess.TimeoutExpired:
            self._server.kill()

    def _await_server(self, info):
        deadline = time.monotonic() + 90
        while self._server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, ValueError):
                self._port = json.loads(info.read_text())["port"]
                self.api("status")
                return
            time.sleep(0.1)
        raise RuntimeError(f"JupyterLab did not start:\n{self.log.read_text()}")


class Notebook:
    """One notebook in its own browser tab. `page` is Playwright's."""

    def __init__(self, page, path, kernel):
        self.page, self.path, self._kernel = page, path, kernel
        self._await_ready()

    def cell(self, index):
        return self.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def is_busy(self, index):
        return "*" in self.cell(index).locator(".jp-InputPrompt").inner_text()

    def command(self, name, args=None, wait=True):
        call = "jupyterapp.commands.execute(name, args)"
        self.page.evaluate(
            f"async ([name, args]) => {{ {'await' if wait else ''} {call}; }}", [name, args or {}]
        )

    def run(self, index, wait=True):
        self.page.evaluate(
            """index => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = index;
                notebook.deselectAll();
            }""",
            index,
        )
        self.command("notebook:run-cell", wait=wait)

    def run_all(self):
        self.command("notebook:run-all-cells")

    def save(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.path, 4)

    def reload(self):
        self.page.reload()
        self.page.wait_for_function("window.jupyterapp !== undefined")
        self.page.evaluate("() => jupyterapp.restored.then(() => {})")
        self.command("docmanager:open", {"path": self.path.name, "factory": "Notebook"})
        self._await_ready()

    def set_theme(self, dark):
        name = f"JupyterLab {'Dark' if dark else 'Light'}"
        self.command("apputils:change-theme", {"theme": name})
        self.page.wait_for_selector(f"body[data-jp-theme-name='{name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def close(self):
        self.page.close()

    def _await_ready(self):
        self.page.wait_for_function("jupyterapp.shell.currentWidget?.context?.isReady")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
        if self._kernel:
            kernel = "jupyterapp.shell.currentWidget.sessionContext.session?.kernel"
            self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")


@pytest.fixture(scope="module")
def browser():
    """One a module: Playwright keeps an event loop running in this thread while it is open."""
    pytest.importorskip("playwright.sync_api", reason="needs Playwright: pip install playwright")
    if find_chromium() is None:
        pytest.skip("needs Chromium on PATH: apt-get install chromium")
    with open_browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory, private_state):
    server = Lab(browser, tmp_path_factory.mktemp("lab"))
    yield server
    server.close()
