"""Find the browser that the page tests drive. Run as a script, it installs one if none starts."""

import os
import shlex
import shutil
import subprocess
import sys

from playwright.sync_api import Error, sync_playwright

EXECUTABLE_NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "chrome",
    "/opt/google/chrome/chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
)
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


class BrowserNotFoundError(Exception):
    pass


def launch_browser(playwright):
    """Launch the first installed browser that starts, or else Playwright's own download.

    An executable can exist and not start: Ubuntu's `chromium-browser` only refers to a snap.
    """
    failures = []
    for executable in *filter(None, map(shutil.which, EXECUTABLE_NAMES)), None:
        try:
            return playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
        except Error as error:
            failures.append(f"{executable or 'Playwright'}: {error.message.splitlines()[0]}")
    raise BrowserNotFoundError(
        "The page tests need Chrome or Chromium, and none starts. `make browser` installs one;"
        " if it cannot, put one on PATH.\n" + "\n".join(failures)
    )


def check_browser():
    with sync_playwright() as playwright:
        browser = launch_browser(playwright)
        print(f"The page tests use Chromium {browser.version}.")
        browser.close()


def generate_install_commands():
    """Yield commands that may each provide a working browser, in order of preference."""
    has_apt = shutil.which("apt-get")
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    if has_apt and (not sudo or shutil.which("sudo")):
        script = "apt-get update -qq && apt-get install -qq --no-install-recommends chromium"
        yield [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", script]
    playwright = [sys.executable, "-m", "playwright"]
    yield [*playwright, "install", "--only-shell", "chromium"]  # needs no privileges
    if has_apt:  # the download's shared libraries; sudo may ask for a password
        yield [*playwright, "install-deps", "chromium"]


def install_browser():
    """Run install commands until a browser starts. Exit with an error if none does."""
    commands = generate_install_commands()
    while True:
        try:
            return check_browser()
        except BrowserNotFoundError as error:
            if not (command := next(commands, None)):
                sys.exit(str(error))
        print(f"No browser starts. Running: {shlex.join(command)}", flush=True)
        subprocess.run(command, stdin=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    install_browser()
