import os
import shutil
import subprocess
from pathlib import Path

from tests.support.needs import need
from tests.support.server import served


def test_the_servers_page_works_in_chromium_and_says_what_fails(node, shop, tmp_path):
    need(shutil.which(os.environ.get("CHROMIUM", "/usr/bin/chromium")), "Install Chromium, or set CHROMIUM.")
    (tmp_path / "token").write_text("sesame")
    with served(shop, "--token-file", tmp_path / "token", "--rewards", tmp_path / "rewards") as server:
        command = ["node", Path(__file__).with_name("docs_page.mjs"), server.url, "sesame"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
