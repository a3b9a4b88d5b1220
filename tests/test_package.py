import os
import subprocess
import sys
import zipfile

import pytest

import sopeval
from sopeval.domain.loader import builtin_domains
from tests.support.runs import ROOT, trials


def test_every_public_name_resolves():
    assert all(getattr(sopeval, name) for name in sopeval.__all__)


@pytest.mark.slow
def test_the_wheel_holds_every_domain_and_takes_no_generic_name(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names == {"sopeval", "sopeval_domains", "sopeval_mock_tools"}

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], env=env, text=True)

    assert python("-c", "import sopeval_domains as d; print(d.__file__)").startswith(str(site))
    python("-m", "sopeval", "run", "--model", "reference", "--domain", "all", "--limit", "1", "--out", "run")
    assert {record["domain"] for record in trials() if record["correct"]} == set(builtin_domains())
