"""The image's health check. It imports little, because it runs twice a minute for ever."""

import os
import socket
import sys

TIMEOUT_SECONDS = 5


def status_line(host: str, port: int, tls: bool) -> str:
    with socket.create_connection((host, port), TIMEOUT_SECONDS) as connection:
        if tls:
            import ssl

            # The certificate names the host as scrapers know it, and no secret is sent.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = context.wrap_socket(connection)
        with connection, connection.makefile("rb") as reply:
            connection.sendall(b"GET /-/healthy HTTP/1.0\r\n\r\n")
            return reply.readline(200).decode("ascii", "replace").strip()


def main() -> str | None:
    host, _, port = (os.environ.get("ACCELSCOPE_WEB_LISTEN_ADDRESS") or ":10090").rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    answers = []
    for tls in (False, True):
        try:
            answers.append(status_line(host, int(port), tls))
        except OSError as error:
            answers.append(str(error))
        if answers[-1].split()[1:2] == ["200"]:
            return None
    return f"{host} port {port} is not healthy. HTTP: {answers[0]!r}. HTTPS: {answers[1]!r}."


if __name__ == "__main__":
    sys.exit(main())
