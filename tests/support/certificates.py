"""An authority, a server on loopback, a robot and a visitor; and a forged robot, whom the authority has not signed."""

import subprocess


def make_certificates(folder):
    for name in ("ca", "forged", "server", "robot", "visitor"):
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name.replace('forged', 'robot')}"]
        command += ["-CA", "ca.pem", "-CAkey", "ca.key"] * (name not in ("ca", "forged"))
        command += ["-addext", "basicConstraints=CA:FALSE"] * (name != "ca")
        command += ["-addext", "subjectAltName=IP:127.0.0.1"] * (name == "server")
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder
