"""The image's lock against the project's needs, and the manifests against each other and Kubernetes' schemas."""

import importlib.metadata
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"


def test_the_lock_has_what_plait_its_build_and_torch_need():
    """If this fails, run `make lock`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    locked = dict(re.findall(r"^([\w-]+)==(\S+)", (DEPLOY / "lock/requirements.txt").read_text(), re.MULTILINE))
    needs = project["project"]["dependencies"] + project["build-system"]["requires"]
    needs += [need for need in importlib.metadata.requires("torch") if ";" not in need]
    for need in map(Requirement, needs):
        if need.name not in ("torch", "triton"):
            assert locked[canonicalize_name(need.name)] in need.specifier, need


@pytest.mark.parametrize("name", ["requirements.txt", "cuda.txt"])
def test_a_lock_names_no_index_so_that_any_mirror_serves_it(name):
    assert not re.search(r"://|--find-links", (DEPLOY / "lock" / name).read_text())


def test_the_manifests_name_the_same_pods_port_and_claim():
    files = DEPLOY / "kubernetes.yaml", DEPLOY / "inference-pool.yaml"
    kinds = {each["kind"]: each for file in files for each in yaml.safe_load_all(file.read_text())}
    pod = kinds["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    for kind in "Deployment", "PodDisruptionBudget", "InferencePool":
        assert kinds[kind]["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert kinds["InferencePool"]["spec"]["targetPorts"] == [{"number": container["ports"][0]["containerPort"]}]
    (route,) = kinds["HTTPRoute"]["spec"]["rules"]
    assert route["backendRefs"][0]["name"] == kinds["InferencePool"]["metadata"]["name"]

    (data,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/data")
    claim = {"claimName": kinds["PersistentVolumeClaim"]["metadata"]["name"]}
    assert {"name": data, "persistentVolumeClaim": claim} in pod["spec"]["volumes"]


def test_the_init_container_downloads_what_the_server_will_read():
    parts = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    (pod,) = (each["spec"]["template"]["spec"] for each in parts if each["kind"] == "Deployment")
    (download,), (server,) = pod["initContainers"], pod["containers"]
    for shared in "args", "env", "envFrom", "volumeMounts":
        assert download[shared] is server[shared], f"{shared} must be an alias, so that an edit reaches both"


@pytest.mark.skipif("FLEET_BIN" not in os.environ, reason="run `make test-fleet`")
def test_the_manifest_fits_the_schemas_of_kubernetes():
    validate = Path(os.environ["FLEET_BIN"]) / "kubernetes-validate"
    subprocess.run([validate, "--strict", DEPLOY / "kubernetes.yaml"], check=True)
