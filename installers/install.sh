#!/usr/bin/env bash
# Installs gemkiln from the kit that this file is in or beside. `bash install.sh --help` says more.
# It uses nothing but bash's builtins and Python, and leaves the checks to the kit's own installer.
set -euo pipefail

fail() {
  printf 'Error: %s\n' "$1" >&2
  exit 1
}

here=.
[[ ${BASH_SOURCE[0]:-} == */* ]] && here=${BASH_SOURCE[0]%/*}

if (($#)) && [[ $1 != -* ]]; then
  kit=$1
  shift
elif [[ -e $here/kit.json ]]; then
  kit=$here
else
  shopt -s nullglob
  kits=("$here"/*.tar "$here"/*.tar.001)
  ((${#kits[@]})) || fail "There is no kit in $here. Name one: bash install.sh KIT.tar"
  ((${#kits[@]} == 1)) || fail "There are several kits in $here. Name one: bash install.sh KIT.tar"
  kit=${kits[0]}
fi
[[ $kit == *.tar.[0-9][0-9][0-9] ]] && kit=${kit%.*}
[[ -e $kit ]] || [[ ! -e $kit.001 ]] || kit=$kit.001
[[ -r $kit ]] || fail "$kit is missing or cannot be read. Check the path, and copy every part."

# Any Python 3 can run the checks, and they then look for the version that the kit needs.
python=
for candidate in python3 /usr/bin/python3 python3.{14,13,12,11}; do
  if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
    python=$candidate
    break
  fi
done
[[ $python ]] || fail "There is no Python 3.8 or later on this machine. Install its python3 package."

exec "$python" -I -c '
import hashlib, os, sys, tarfile, tempfile

def first_files(kit):
    names = ("SHA256SUMS", "installer.pyz")
    if os.path.isdir(kit):
        return [open(os.path.join(kit, name), "rb").read() for name in names]
    with tarfile.open(kit, "r:") as tar:
        return [tar.extractfile(tar.next()).read() for _ in names]

try:
    sums, installer = first_files(sys.argv[1])
except Exception:
    sums = installer = b""
if hashlib.sha256(installer).hexdigest().encode() + b"  installer.pyz" not in sums:
    sys.exit("Error: %s is damaged, or is no gemkiln kit. Copy it again." % sys.argv[1])
# In memory, so that even a full disk gets its own message.
held = os.memfd_create("installer") if hasattr(os, "memfd_create") else tempfile.mkstemp()[0]
os.write(held, installer)
sys.path.insert(0, "/dev/fd/%d" % held)
from gemkiln_installer.cli import install_main
install_main(sys.argv[1:])
' "$kit" "$@"
