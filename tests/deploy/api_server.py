"""A real Kubernetes API server on loopback. It has no node, so pods are admitted and never run."""

import json
import os
import secrets
import subprocess

import yaml

from tests.support.processes import Job, free_port, until


class ApiServer:
    def __init__(self, stack, folder):
        token, key, port = secrets.token_hex(), folder / "accounts.key", free_port()
        store, store_peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        (folder / "users.csv").write_text(f"{token},tester,1,system:masters\n")
        etcd = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": store_peer}
        server = {
            **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
            **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), key),
            "secure-port": port,
            "etcd-servers": store,
            "cert-dir": folder,
            "token-auth-file": folder / "users.csv",
            "service-account-issuer": "tests",
            "endpoint-reconciler-type": "none",
            "disable-admission-plugins": "ServiceAccount",  # no controller makes the accounts
            "feature-gates": "MutatingAdmissionPolicy=true",
            "runtime-config": "admissionregistration.k8s.io/v1beta1=true",
        }
        for program, flags in (("etcd", etcd | {"unsafe-no-fsync": "true"}), ("kube-apiserver", server)):
            job = Job([program, *(f"--{name}={value}" for name, value in flags.items())], folder / f"{program}.log")
            stack.enter_context(job)
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        self._env = {**os.environ, "KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}
        until(
            lambda: not self.attempt("kubectl", "get", "namespace", "default").returncode, 90, lambda: job.log[-3000:]
        )
        for level in ("privileged", "baseline", "restricted"):
            labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
            self.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": level, "labels": labels}}, keep=True
            )

    def attempt(self, *command, text=None):
        return subprocess.run(command, input=text, env=self._env, capture_output=True, text=True, check=False)

    def run(self, *command, text=None):
        done = self.attempt(*command, text=text)
        assert (done.returncode, "PodSecurity" in done.stderr) == (0, False), done.stderr
        return done.stdout

    def create(self, manifest, namespace="baseline", keep=False):
        """The object as the server would store it."""
        flags = ["-n", namespace, "--validate=strict", "-o", "json", *["--dry-run=server"] * (not keep)]
        return json.loads(self.run("kubectl", "create", "-f", "-", *flags, text=json.dumps(manifest)))
