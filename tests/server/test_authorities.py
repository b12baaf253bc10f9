"""A private authority in SSL_CERT_FILE or SSL_CERT_DIR counts beside the public ones."""

import json
import os
import subprocess
import sys

import pytest

# A child of the server does the downloads, with httpx's context; webhooks and the rest have Python's.
_TRUSTED = """
import json, ssl, httpx
contexts = httpx.create_ssl_context(), ssl.create_default_context()
print(json.dumps([[str(each["subject"]) for each in context.get_ca_certs()] for context in contexts]))
"""
_SERVER = f"""
import subprocess, sys
import substrate.__main__
sys.modules["substrate.cli"] = cli = type(sys)("cli")
cli.run = lambda: subprocess.run([sys.executable, "-c", {_TRUSTED!r}], check=True)
substrate.__main__.main()
"""


def trusted(**variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SSL_")} | variables
    done = subprocess.run([sys.executable, "-c", _SERVER, "serve"], env=environment, capture_output=True, text=True)
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_both_kinds_are_trusted(tmp_path, variable):
    made = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=site-ca -keyout key -out ca.pem && openssl rehash ."
    subprocess.run(made, shell=True, cwd=tmp_path, check=True, capture_output=True)
    contexts, _ = trusted(**{variable: tmp_path / "ca.pem" if variable == "SSL_CERT_FILE" else tmp_path})
    for subjects in map(str, contexts):
        assert "site-ca" in subjects and "Amazon Root CA 1" in subjects


def test_a_file_without_certificates_is_named_and_costs_no_public_authority(tmp_path):
    contexts, said = trusted(SSL_CERT_FILE=tmp_path / "absent.pem")
    assert said == f"warning: {tmp_path}/absent.pem is no readable file of certificates in PEM form, and is ignored\n"
    assert all("Amazon Root CA 1" in str(subjects) for subjects in contexts)
