"""A token service for an OCI registry, by Distribution's specification of token authentication."""

import base64
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from edgefleet_server.trust.certificates import Issuer

NAME = "test"


class TokenService(HTTPServer):
    """Anyone may pull, and `builder`, with the password `sesame`, may push."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self._issuer = Issuer.new()
        self.certificate = self._issuer.certify_authority(self._issuer)
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        self.scopes = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def token(self, scope, allowed):
        """It grants what was asked for and is allowed, and refuses nothing."""
        self.scopes.append(scope)
        kind, name, asked = scope.split(":")
        access = {"type": kind, "name": name, "actions": sorted(allowed & {*asked.split(",")})}
        now = int(time.time())
        claims = {"iss": NAME, "aud": NAME, "nbf": now, "exp": now + 300, "access": [access]}
        chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(self.certificate)).decode()]
        parts = ({"typ": "JWT", "alg": "ES256", "x5c": chain}, claims)
        signed = b".".join(_packed(json.dumps(it).encode()) for it in parts)
        pair = decode_dss_signature(self._issuer.key.sign(signed, ec.ECDSA(hashes.SHA256())))
        return (signed + b"." + _packed(b"".join(it.to_bytes(32) for it in pair))).decode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        if login not in (b"", b"builder:sesame"):
            self.send_error(401)
            return
        (scope,) = parse_qs(urlsplit(self.path).query)["scope"]
        token = self.server.token(scope, {"pull", "push"} if login else {"pull"})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"token": token}).encode())

    def log_message(self, *_):
        pass


def _packed(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")
