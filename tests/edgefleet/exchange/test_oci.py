"""Against a real registry: Debian's build of CNCF Distribution."""

import base64
import json
from pathlib import Path

import httpx
import pytest

import edgefleet
from edgefleet.exchange.oci import MANIFEST_TYPE, TITLE
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.formats import digest_of_file
from tests.builder.environments import side
from tests.support.engines import Engine, free_ports
from tests.support.processes import OPERATOR, call, call_json
from tests.support.token_service import NAME, TokenService

# Its password is "sesame".
ACCOUNT = "builder:$2b$04$BcFacZaSv2uoavwAJqyM5OVp45Eq.XujZiLduqkCVbKf6AjGRgh2q"


class Registry(Engine):
    def __init__(self, program, *, guarded=False, tokens=None):
        super().__init__()
        (port,) = free_ports(1)
        self.host = f"127.0.0.1:{port}"
        config = {"version": "0.1", "http": {"addr": self.host}}
        config["storage"] = {"filesystem": {"rootdirectory": str(self.folder)}}
        if guarded:
            (self.folder / "accounts").write_text(ACCOUNT)
            config["auth"] = {"htpasswd": {"realm": "test", "path": "accounts"}}
        if tokens:
            (self.folder / "ca.pem").write_text(tokens.certificate)
            names = {"service": NAME, "issuer": NAME}
            config["auth"] = {"token": {"realm": tokens.url, "rootcertbundle": "ca.pem", **names}}
        (self.folder / "config.yml").write_text(json.dumps(config))
        self.command = [program, "serve", "config.yml"]

    def answers(self):
        return httpx.get(f"http://{self.host}/v2/", trust_env=False)

    def blob(self, sha256):
        return next(self.folder.glob(f"docker/registry/v2/blobs/sha256/*/{sha256}/data"))


@pytest.fixture
def program(require, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return side(require, "registry") / "usr/bin/docker-registry"


@pytest.fixture
def registry(program):
    with Registry(program) as engine:
        yield engine


def contents(folder):
    return {it.relative_to(folder): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def docker_login(home, name):
    auths = {name: {"auth": base64.b64encode(b"builder:sesame").decode()}}
    (home / ".docker").mkdir()
    (home / ".docker/config.json").write_text(json.dumps({"auths": auths}))


def test_a_release_comes_back_whole_by_tag_or_digest(registry, release, tmp_path):
    place = f"{registry.host}/models/colours"
    pushed = call_json(OPERATOR, "release", "push", release, place, "--plain-http")
    tagged, digest = pushed["reference"].split("@")
    assert tagged == f"{place}:1.0_b"
    pull = ["release", "pull", "--plain-http", "--out"]
    (tmp_path / "a").mkdir()
    assert call_json(OPERATOR, *pull, ".", tagged, cwd=tmp_path / "a") == pushed
    edgefleet.pull_release(f"{place}@{digest}", tmp_path / "b", plain_http=True)
    sent = contents(release)
    assert b"data:image/jpeg" in sent.pop(Path("report.html"))  # It shows samples, so it stays.
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == sent
    assert edgefleet.push_release(tmp_path / "a", place, plain_http=True).reference.endswith(digest)
    assert "already exists" in call(OPERATOR, *pull, tmp_path / "a", tagged, status=2).stderr
    assert "404" in call(OPERATOR, *pull, tmp_path / "c", f"{place}:2", status=1).stderr
    with pytest.raises(EdgefleetError, match="add --plain-http"):
        edgefleet.pull_release(tagged, tmp_path / "c")


def test_a_changed_file_or_manifest_leaves_nothing_behind(registry, release, tmp_path):
    place = f"{registry.host}/colours"
    pinned = edgefleet.push_release(release, place, plain_http=True).reference
    url, headers = f"http://{registry.host}/v2/colours/manifests", {"Accept": MANIFEST_TYPE}
    original = httpx.get(f"{url}/1.0_b", headers=headers, trust_env=False).text

    def refused(reference, kind, message):
        with pytest.raises(kind, match=message):
            edgefleet.pull_release(reference, tmp_path / "pulls/out", plain_http=True)
        assert not any((tmp_path / "pulls").iterdir())

    def retitled(old, new):
        body = original.replace(f'"{TITLE}":"{old}"', f'"{TITLE}":"{new}"')
        headers = {"Content-Type": MANIFEST_TYPE}
        httpx.put(f"{url}/odd", content=body, headers=headers, trust_env=False).raise_for_status()
        return f"{place}:odd"

    refused(retitled("report.json", "../escaped"), EdgefleetError, "not a release")
    refused(retitled("report.json", "cpu/labels.txt"), TamperedError, "hash in its manifest")
    model = registry.blob(digest_of_file(release / "arm-cpu/model.onnx"))
    model.write_bytes(model.read_bytes()[::-1])
    refused(pinned, TamperedError, "arm-cpu/model.onnx differs")
    registry.blob(pinned[-64:]).write_text(original.replace("report.json", "report.jsox"))
    refused(pinned, TamperedError, "differs from its digest")


@pytest.mark.slow
def test_a_login_comes_from_docker_or_from_variables(program, release, tmp_path, monkeypatch):
    with Registry(program, guarded=True) as registry:
        place = f"{registry.host}/colours:1"
        with pytest.raises(EdgefleetError, match="docker login"):
            edgefleet.push_release(release, place, plain_http=True)
        docker_login(tmp_path, registry.host)
        edgefleet.push_release(release, place, plain_http=True)
        monkeypatch.setenv("EDGEFLEET_REGISTRY_USER", "builder")
        with pytest.raises(EdgefleetError, match="401"):
            edgefleet.pull_release(place, tmp_path / "out", plain_http=True)
        monkeypatch.setenv("EDGEFLEET_REGISTRY_PASSWORD", "sesame")
        assert edgefleet.pull_release(place, tmp_path / "out", plain_http=True).name == "test"


def test_a_token_service_gives_a_wider_token_for_a_push(program, release, tmp_path, monkeypatch):
    with TokenService() as tokens, Registry(program, tokens=tokens) as registry:
        place = f"{registry.host}/colours:1"
        with pytest.raises(EdgefleetError, match="docker login"):
            edgefleet.push_release(release, place, plain_http=True)
        with monkeypatch.context() as patch:
            patch.setenv("EDGEFLEET_REGISTRY_USER", "builder")
            with pytest.raises(EdgefleetError, match="docker login"):
                edgefleet.push_release(release, place, plain_http=True)
            patch.setenv("EDGEFLEET_REGISTRY_PASSWORD", "sesame")
            tokens.scopes.clear()
            pushed = edgefleet.push_release(release, place, plain_http=True)
        assert len(tokens.scopes) == 2  # To look, and then to push every file.
        assert edgefleet.pull_release(place, tmp_path / "out", plain_http=True) == pushed


def test_docker_hub_is_known_by_its_three_names(program, release, tmp_path, monkeypatch):
    with TokenService() as tokens, Registry(program, tokens=tokens) as registry:
        monkeypatch.setattr("edgefleet.exchange.registry.HUB_HOST", registry.host)
        docker_login(tmp_path, "https://index.docker.io/v1/")
        pushed = edgefleet.push_release(release, "docker.io/colours:1", plain_http=True)
        assert pushed.reference.startswith("docker.io/colours:1@")
        place = f"{registry.host}/library/colours:1"
        assert edgefleet.pull_release(place, tmp_path / "out", plain_http=True).name == "test"


@pytest.mark.parametrize("reference", ["colours:1", "models/colours:1", "localhost/Colours:1"])
def test_a_reference_must_name_its_registry(tmp_path, reference):
    with pytest.raises(InputError, match="should be like"):
        edgefleet.pull_release(reference, tmp_path / "out")
