"""Checks the files in deploy/, and runs their commands. scripts/test-packaging runs this.

The sample engine stands in for vLLM, unless MEDUSA_TEST_VLLM names vLLM's environment on the emulator.
"""

import json
import os
import shutil
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kubernetes_validate
import yaml
from containers import Engine, Image, Pod, Server, Spec, last_stage, new_folder
from installs import BUILD, ROOT, new_environment, run, runtime_wheel

DEPLOY = ROOT / "deploy"
DOCUMENTS = {path.stem: yaml.safe_load(path.read_text()) for path in DEPLOY.glob("*.yaml")}
# The alert rules are a file for Prometheus.
MANIFESTS = {name: document for name, document in DOCUMENTS.items() if name != "alerts"}
PODS = {name: one["spec"]["template"]["spec"] for name, one in MANIFESTS.items() if "template" in one["spec"]}
KUBERNETES_RELEASES = ("1.30", "1.34")
REAL_VLLM = os.environ.get("MEDUSA_TEST_VLLM")
NEW_DRIVER = {"MEDUSA_EMULATOR_DRIVER_VERSION": "13010"}
# Like vLLM, it needs the model, a home and shared memory, and serves on port 8000.
STAND_IN = """#!/bin/sh -e
test "$1" = serve
seed=$(cat "$2/seed")
mkdir -p ~/.config/vllm
touch ~/.config/vllm/used /dev/shm/used
exec medusa-sample-llm --port 8000 --seed "$seed" --batch-sizes=1,2 --profile-tokens=16 --context=64
"""


def stand_in() -> Engine:
    prefix = new_environment("engine")
    shutil.copy(BUILD / "bin/medusa-sample-llm", prefix / "bin")
    (prefix / "bin/vllm").write_text(STAND_IN)
    (prefix / "bin/vllm").chmod(0o755)
    model = new_folder(0o755)
    (model / "seed").write_text("7")
    driver = BUILD.resolve() / "lib/medusa/emulator"
    return Engine(prefix, [Path(sys.base_prefix), driver], {"LD_LIBRARY_PATH": str(driver)}, model)


def real_vllm(prefix: Path) -> Engine:
    model = new_folder(0o755)
    script = f"""if True:
        import json, os, pathlib, conftest, on_emulator, test_vllm
        conftest.write_model(pathlib.Path({str(model)!r}))
        variables = conftest.LOCAL | test_vllm.BENCH
        variables = {{name: str(value) for name, value in variables.items() if value and name != "HOME"}}
        options = list(map(str, test_vllm.SMALL))
        print(json.dumps([os.path.dirname(on_emulator.__file__), variables, options]))"""
    output = run(prefix / "bin/python", "-c", script, PYTHONPATH=ROOT / "tests/engines")
    bench, variables, options = json.loads(output.splitlines()[-1])
    run("chmod", "-R", "a+rX", model)
    driver = (prefix / "lib/libcuda.so.1").resolve().parent
    return Engine(prefix, [Path(bench), driver], variables, model, options)


def containers_of(pod: Spec) -> list[Spec]:
    return [*pod.get("initContainers", []), *pod["containers"]]


class Files(unittest.TestCase):
    def test_each_manifest_follows_kubernetes_schemas(self) -> None:
        for name, manifest in MANIFESTS.items():
            for release in KUBERNETES_RELEASES:
                with self.subTest(name, release=release):
                    kubernetes_validate.validate(manifest, release, strict=True)

    def test_the_schemas_refuse_a_misspelt_field(self) -> None:
        misspelt = json.loads(json.dumps(MANIFESTS["deployment"]).replace("runAsNonRoot", "runAsNotRoot"))
        with self.assertRaisesRegex(kubernetes_validate.ValidationError, "runAsNotRoot"):
            kubernetes_validate.validate(misspelt, KUBERNETES_RELEASES[-1], strict=True)

    def test_every_container_has_the_same_engine_and_no_privileges(self) -> None:
        (served,) = PODS["deployment"]["containers"]
        for name, pod in PODS.items():
            self.assertTrue(pod["securityContext"]["runAsNonRoot"], name)
            for container in containers_of(pod):
                for key in ("image", "args", "env", "resources", "securityContext"):
                    self.assertEqual(container.get(key), served.get(key), f"{name}: {key}")
        self.assertFalse(served["securityContext"]["allowPrivilegeEscalation"])

    def test_the_service_and_prometheus_reach_the_engines_port(self) -> None:
        service = MANIFESTS["service"]["spec"]
        for name in ("deployment", "deployment-init"):
            metadata = MANIFESTS[name]["spec"]["template"]["metadata"]
            (port,) = PODS[name]["containers"][0]["ports"]
            self.assertEqual(service["selector"], metadata["labels"])
            self.assertEqual(service["ports"][0]["targetPort"], port["name"])
            self.assertEqual(metadata["annotations"]["prometheus.io/port"], str(port["containerPort"]))

    def test_both_containerfiles_end_with_the_same_steps(self) -> None:
        from_source = last_stage(DEPLOY / "Containerfile.source")
        self.assertEqual(
            [(name, text.removeprefix("--from=build /")) for name, text in from_source],
            last_stage(DEPLOY / "Containerfile"),
        )


@unittest.skipUnless(os.geteuid() == 0, "only root can become the pods' user")
class Commands(unittest.TestCase):
    """The volume that the tests share has the archive of one capture Job."""

    image: Image
    claims: dict[str, Path]

    @classmethod
    def setUpClass(cls) -> None:
        engine = real_vllm(Path(REAL_VLLM).resolve()) if REAL_VLLM else stand_in()
        context = new_folder(0o755)
        (context / "dist").mkdir()
        shutil.copy(os.environ.get("MEDUSA_TEST_WHEEL") or runtime_wheel(), context / "dist")
        cls.image = Image(DEPLOY / "Containerfile", context, engine)
        cls.claims = cls.empty_claims()
        cls.complete("capture-job", cls.claims)

    @classmethod
    def empty_claims(cls) -> dict[str, Path]:
        models = new_folder(0o755)
        shutil.copytree(cls.image.engine.model, models / "model")
        return {MANIFESTS["volume"]["metadata"]["name"]: new_folder(0o755), "models": models}

    @classmethod
    def complete(cls, job: str, claims: dict[str, Path], status: int = 0, **node: str) -> None:
        pod = Pod(cls.image, MANIFESTS[job], claims, **node)
        result = pod.run(pod.spec["containers"][0])
        if result.returncode != status:
            raise AssertionError(f"{job} exited with {result.returncode}:\n{result.stdout}{result.stderr}")

    def archives(self, claims: dict[str, Path]) -> dict[str, int]:
        return {path.name: path.stat().st_mtime_ns for path in claims["medusa-archives"].rglob("*.medusa")}

    def answer(self, server: Server) -> str:
        body = {"prompt": "t5 t6 t7", "max_tokens": 6, "temperature": 0}
        result = server.request("http", "/v1/completions", body)
        self.assertEqual(result.returncode, 0, result.stderr + server.log())
        return str(json.loads(result.stdout)["choices"][0]["text"])

    def serve(self, pod: Pod) -> tuple[set[str], str]:
        """Returns the outcomes of the pod's stages, with each miss as its reason, and an answer."""
        with pod.serving(pod.spec["containers"][0]) as server:
            answer = self.answer(server)
            (rank,) = json.loads((pod.volumes["tmp"] / "medusa.json").read_text())["ranks"]
        return {stage["reason"] or stage["outcome"] for stage in rank["stages"]} - {
            "always_runs",
            "earlier_miss",
        }, answer

    def test_a_replica_is_not_root_and_can_write_only_its_scratch_volumes(self) -> None:
        pod = Pod(self.image, MANIFESTS["deployment"], self.claims)
        folders = f"/ /etc /usr {self.image.engine.prefix} /archives /models ~ /tmp /dev/shm"
        script = f"id -u; id -g; for folder in {folders}; do touch $folder/new && echo $folder; done"
        result = pod.run_script(pod.spec["containers"][0], script)
        self.assertEqual(
            result.stdout.split(), [*self.image.user.split(":"), "/home/engine", "/tmp", "/dev/shm"]
        )
        self.assertEqual(result.stderr.count("Read-only file system"), 6, result.stderr)

    def test_a_replica_restores_and_on_a_new_driver_starts_normally_with_the_same_answer(self) -> None:
        outcomes, answer = self.serve(Pod(self.image, MANIFESTS["deployment"], self.claims))
        self.assertEqual(outcomes, {"restored"})
        self.assertTrue(answer)
        stale = Pod(self.image, MANIFESTS["deployment"], self.claims, **NEW_DRIVER)
        self.assertEqual(self.serve(stale), ({"driver_changed"}, answer))

    def test_the_capture_job_can_run_again_and_leaves_the_archive(self) -> None:
        before = self.archives(self.claims)
        self.assertEqual(len(before), 1)
        self.complete("capture-job", self.claims)
        self.assertEqual(self.archives(self.claims), before)

    def test_the_fits_job_fails_on_a_new_driver(self) -> None:
        self.complete("fits-job", self.claims)
        self.complete("fits-job", self.claims, status=1, **NEW_DRIVER)

    @unittest.skipIf(REAL_VLLM, "a second capture takes minutes")
    def test_pods_that_start_at_once_make_one_archive_and_restore_it(self) -> None:
        claims = self.empty_claims()
        pods = [Pod(self.image, MANIFESTS["deployment-init"], claims) for _ in range(2)]
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda pod: pod.run(pod.spec["initContainers"][0]), pods))
        self.assertEqual([result.returncode for result in results], [0, 0])
        self.assertEqual(len(self.archives(claims)), 1, results)
        for pod in pods:
            self.assertEqual(self.serve(pod)[0], {"restored"})

    def test_an_init_container_that_cannot_capture_lets_the_pod_start(self) -> None:
        claims = self.empty_claims() | {"models": new_folder(0o755)}
        pod = Pod(self.image, MANIFESTS["deployment-init"], claims)
        result = pod.run(pod.spec["initContainers"][0])
        self.assertEqual(result.returncode, 0)
        self.assertIn("The engine will start normally.", result.stdout)
