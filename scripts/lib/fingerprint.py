"""Usage: fingerprint.py FOLDER VERSION SOURCE DEPFILE

Writes a source file that defines abi::kFingerprint: a hash of the version and of FOLDER's files.
"""

import hashlib
import sys
from pathlib import Path


def main(folder: Path, version: str, source: Path, depfile: Path) -> None:
    files = sorted([*folder.glob("[!.]*.h"), *folder.glob("[!.]*.cpp")])
    digest = hashlib.sha256(version.encode() + b"".join(file.read_bytes() for file in files))
    source.write_text('#include "abi/fingerprint.h"\n'
                      "const std::array<uint8_t, 32> urnic::abi::kFingerprint"
                      f"{{{', '.join(map(str, digest.digest()))}}};\n")
    # The folder changes when a file is added.
    names = [str(path).replace(" ", "\\ ") for path in (source, folder, *files)]
    depfile.write_text(f"{names[0]}: {' '.join(names[1:])}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
