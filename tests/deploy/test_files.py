"""`deploy-files`, the wheel that carries them, and the Compose file."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.deploy.sandbox import CONDA
from tests.support.processes import ROOT, execute, trainvitals
from trainvitals_daemon.deployment.files import write_files
from trainvitals_daemon.errors import UserError


def test_files_that_the_user_has_changed_are_kept(folder):
    written = write_files(folder)
    assert write_files(folder) == written
    edited, deleted = folder / "deploy/systemd/daemon.toml", folder / "deploy/slurm/train.sbatch"
    edited.write_text("mine")
    deleted.unlink()

    with pytest.raises(UserError, match=r"daemon\.toml would be overwritten"):
        write_files(folder)
    assert (edited.read_text(), deleted.exists()) == ("mine", False)
    write_files(folder, overwrite=True)
    assert edited.read_text() != "mine"


def test_runbook_links_lead_to_the_users_copy(folder):
    trainvitals("deploy-files", folder, "--docs-url", "https://wiki.example.org/vitals/")
    for name in ("prometheus/rules.yml", "kubernetes/monitoring/prometheus-rule.yaml"):
        text = (folder / "deploy" / name).read_text()
        assert '"https://wiki.example.org/vitals/runbook.md#grad_spike"' in text
        assert '"docs/' not in text
    with pytest.raises(UserError, match="--docs-url"):
        write_files(folder, 'https://example.org/"{{')


@pytest.mark.wide
def test_wheel_built_from_the_images_context_writes_the_same_files(folder):
    (folder / "context").mkdir()
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            copy = shutil.copytree if (ROOT / line[1:]).is_dir() else shutil.copy
            copy(ROOT / line[1:], folder / "context" / line[1:])
    execute(sys.executable, "-m", "build", "--wheel", "--outdir", folder, folder / "context")
    zipfile.ZipFile(*folder.glob("*.whl")).extractall(folder / "site")
    trainvitals("deploy-files", folder / "wheel", cwd=folder, PYTHONPATH=str(folder / "site"))
    write_files(folder / "checkout")

    assert (folder / "site/trainvitals_daemon/bundled/grafana/dashboards/trainvitals-fleet.json").exists()
    execute("diff", "--recursive", folder / "wheel", folder / "checkout")


@pytest.mark.wide
def test_compose_wires_the_services_together(folder):
    write_files(folder)
    command = [
        CONDA / "docker-compose",
        f"--file={folder}/deploy/compose/compose.yaml",
        "config",
        "--format=json",
    ]
    assert "choose a password" in execute(*command, check=False, GRAFANA_PASSWORD="").stderr
    services = json.loads(execute(*command, GRAFANA_PASSWORD="x").stdout)["services"]
    bound = {
        volume["target"]: Path(volume["source"])
        for service in services.values()
        for volume in service["volumes"]
        if volume["type"] == "bind"
    }
    grafana = services["grafana"]["environment"]
    files = bound["/etc/prometheus/targets"].iterdir()
    addresses = [target for file in files for target in yaml.safe_load(file.read_text())[0]["targets"]]

    assert all(path.exists() for path in bound.values())
    assert sorted(address.partition(":")[0] for address in addresses) == ["alertmanager", "daemon"]
    assert set(services) == {"alertmanager", "daemon", "grafana", "prometheus"}
    assert list(bound[grafana["DASHBOARDS_DIR"]].glob("*.json"))
    for kind, variable in (("dashboards", "DASHBOARDS_DIR"), ("datasources", "PROMETHEUS_URL")):
        assert variable in grafana
        assert f"${variable}" in (bound[f"/etc/grafana/provisioning/{kind}"] / "trainvitals.yml").read_text()
    assert {port["host_ip"] for it in services.values() for port in it.get("ports", ())} == {"127.0.0.1"}
