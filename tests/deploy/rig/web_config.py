"""The files that put an agent behind TLS and a password."""

import json

import bcrypt
import trustme

USER, PASSWORD = "prometheus", "correct-horse"


def web_config(folder):
    """Their text by name, for an agent that finds them in `folder`."""
    certificate = trustme.CA().issue_cert("accelscope")
    settings = {
        "tls_server_config": {"cert_file": f"{folder}/tls.crt", "key_file": f"{folder}/tls.key"},
        "basic_auth_users": {USER: bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()},
    }
    return {
        "web.yml": json.dumps(settings),
        "tls.crt": certificate.cert_chain_pems[0].bytes().decode(),
        "tls.key": certificate.private_key_pem.bytes().decode(),
    }
