"""The real Terraform and its AWS provider, which `make test-terraform` installs."""

import json
import os
import shutil
import subprocess

from . import ASSETS

_PREFIX = ASSETS / "terraform"
_SERVICES = "SAGEMAKER", "APPLICATION_AUTO_SCALING"


class Terraform:
    """A copy of a module in `folder`, whose provider calls the hosting API at `url`."""

    def __init__(self, module, folder, url):
        assert _PREFIX.exists(), "Terraform is not installed. Run `make test-terraform`."
        self._folder = folder
        self._env = (
            os.environ
            | {f"AWS_ENDPOINT_URL_{each}": url for each in _SERVICES}
            # The provider asks STS who it is, and the tests' S3 server answers that too.
            | {"AWS_ENDPOINT_URL_STS": os.environ["AWS_ENDPOINT_URL_S3"]}
            | {"CHECKPOINT_DISABLE": "1", "TF_CLI_ARGS": "-no-color", "TF_INPUT": "0"}
        )
        folder.mkdir()
        shutil.copy(module, folder)
        self.succeed("init", f"-plugin-dir={_PREFIX / 'plugins'}")

    def set(self, **variables):
        path = self._folder / "terraform.tfvars.json"
        earlier = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(earlier | variables))

    def run(self, *arguments, **variables):
        return subprocess.run(
            [_PREFIX / "bin/terraform", *arguments],
            cwd=self._folder,
            env=self._env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def succeed(self, *arguments):
        done = self.run(*arguments)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def apply(self, **variables):
        self.set(**variables)
        return self.succeed("apply", "-auto-approve")

    def require_empty_plan(self):
        assert "No changes." in self.succeed("plan", "-detailed-exitcode")
