"""Writes two self-signed certificates with their keys, which know nothing of each other."""

from pathlib import Path

from distributed import Security

for name in ["ours", "theirs"]:
    made = Security.temporary()
    Path(f"{name}.pem").write_text(made.tls_client_cert)
    Path(f"{name}.key").write_text(made.tls_client_key)
