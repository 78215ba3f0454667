# Runs on the login node, in any POSIX shell. Prints one marked line about a Python that will do, or about those found.
about='
import json, os, platform, sys
if sys.version_info < (3, 11):
    sys.exit(print("@@old", sys.executable, platform.python_version()))
import ctypes, sqlite3, ssl, zlib
print("\n@@found", json.dumps(dict(path=os.path.realpath(sys.executable), version="%d.%d" % sys.version_info[:2],
    machine=platform.machine(), glibc=platform.libc_ver()[1], library_path=os.environ.get("LD_LIBRARY_PATH", ""))))
'
try='for name in ${wanted:-python3.12 python3.11 python3.13 python3.14 python3 python}; do
    "$name" -E -s -c "$about" 2>/dev/null | grep "^@@"
done'
modules='type module >/dev/null 2>&1 || for init in /etc/profile.d/*mod*.sh; do . "$init"; done
for name in $(module -t avail 2>&1 | sed "s/(.*//" | grep -iE "^([a-z-]*[/-])?(python3?|(ana|mini)conda3?|mini(forge|mamba)3?)(/[^ ]*[^/:])?$" | sort -rV | head -n 25); do
    (module load "$name" >/dev/null 2>&1; eval "$try") | grep "^@@found" && break
done'
export about try modules wanted

look() {
    case "$seen" in *@@found*) ;; *) seen="$seen
$("$@" </dev/null 2>/dev/null)" ;; esac
}
seen=
look /bin/sh -c "$try"
look bash -l -c 'eval "$try"'
look bash -l -c 'eval "$modules"'
found=$(printf '%s\n' "$seen" | sed -n 's/^@@found //p' | head -n 1)
printf '\n@@computeai %s\n' "${found:-$(printf '%s\n' "$seen" | sed -n 's/^@@old //p' | sort -u | tr '\n' ';')}"
