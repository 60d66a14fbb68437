"""Compiles our .proto files into the descriptor set that the package loads. Needs grpcio-tools."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "src" / "accelscope" / "proto"
COMMITTED = FOLDER / "descriptors.binpb"


def compile_into(target: Path) -> None:
    sources = sorted(path.name for path in FOLDER.glob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={target}"]
    subprocess.run([*protoc, *sources], cwd=FOLDER, check=True)


if __name__ == "__main__":
    compile_into(COMMITTED)
