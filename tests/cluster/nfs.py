"""One host's view of a folder, with the caches of an NFS client under its default options, and with a quota.

    nfs.py FOLDER MOUNT_POINT QUOTA_FILE

Attributes are remembered for a minute, and so is a missing name, until the host sees that its folder has changed.
Opening a file or a folder asks the server again. Deleting a file frees none of the quota, and one that is open
stays under a hidden name. Delayed writes are not imitated. While the file broken-HOST is beside QUOTA_FILE, with an
errno's name and a part of a path, the paths that hold that part cannot be opened.
"""

import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import fusepy

LIFETIME = 60
FIELDS = ("st_mode", "st_ino", "st_nlink", "st_uid", "st_gid", "st_size")
TIMES = ("st_atime", "st_mtime", "st_ctime")


def described(status):
    return {name: getattr(status, name) for name in FIELDS} | {name: getattr(status, f"{name}_ns") for name in TIMES}


class Client(fusepy.Operations):
    use_ns = True

    def __init__(self, server, quota, host):
        self.server, self.quota = server, Path(quota)
        self.broken = self.quota.with_name(f"broken-{host}")
        self.known = {}  # The attributes of each path, and when they were fetched.
        self.missing = {}  # Each name that was not found, with the time of its folder's last change.

    def fetch(self, path):
        self.known.pop(path, None)
        attributes = described(os.lstat(self.server + path))
        self.known[path] = attributes, time.monotonic()
        self.missing.pop(path, None)
        return attributes

    def cached(self, path):
        attributes, fetched = self.known.get(path, (None, 0))
        return attributes if attributes and time.monotonic() - fetched < LIFETIME else self.fetch(path)

    def getattr(self, path, fh=None):
        if fh:
            return described(os.fstat(fh))
        folder = self.cached(os.path.dirname(path))
        if self.missing.get(path) == folder["st_ctime"]:
            raise fusepy.FuseOSError(errno.ENOENT)
        try:
            return self.cached(path)
        except FileNotFoundError:
            self.missing[path] = self.fetch(os.path.dirname(path))["st_ctime"]
            raise

    def changed(self, *paths):
        """The server's reply to a change tells of the file and of its folder."""
        for path in paths:
            for known in [known for known in self.known if known.startswith(f"{path}/")]:
                del self.known[known]
            for one in (os.path.dirname(path), path):
                with suppress(FileNotFoundError):
                    self.fetch(one)

    def made(self, path):
        uid, gid, _ = fusepy.fuse_get_context()
        os.lchown(self.server + path, uid, gid)
        self.changed(path)

    def spend(self, *kinds):
        with suppress(FileNotFoundError):
            if self.quota.read_text() in kinds:
                raise fusepy.FuseOSError(errno.EDQUOT)

    def fail_if_broken(self, path):
        with suppress(FileNotFoundError, ValueError):
            error, part = self.broken.read_text().split()
            if part in path:
                raise fusepy.FuseOSError(getattr(errno, error))

    def opendir(self, path):
        """Fetch the folder's attributes, as Linux does for every open in nfs_lookup_verify_inode (fs/nfs/dir.c)."""
        self.fetch(path)
        return 0

    def readdir(self, path, fh):
        self.fetch(path)
        names = os.listdir(self.server + path)
        for name in names:
            self.missing.pop(os.path.join(path, name), None)
        return [".", "..", *names]

    def open(self, path, flags):
        self.fail_if_broken(path)
        self.fetch(path)
        return os.open(self.server + path, flags)

    def create(self, path, mode, fi=None):
        self.fail_if_broken(path)
        self.spend("inodes")
        descriptor = os.open(self.server + path, os.O_RDWR | os.O_CREAT, mode)
        self.made(path)
        return descriptor

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        self.spend("blocks")
        self.known.pop(path, None)
        return os.pwrite(fh, data, offset)

    def truncate(self, path, length, fh=None):
        os.truncate(self.server + path, length)
        self.fetch(path)

    def release(self, path, fh):
        os.close(fh)

    def mkdir(self, path, mode):
        self.spend("blocks", "inodes")
        os.mkdir(self.server + path, mode)
        self.made(path)

    def symlink(self, path, target):
        self.spend("inodes")
        os.symlink(target, self.server + path)
        self.made(path)

    def readlink(self, path):
        return os.readlink(self.server + path)

    def link(self, path, source):
        os.link(self.server + source, self.server + path)
        self.changed(path, source)

    def rename(self, source, path):
        os.rename(self.server + source, self.server + path)
        self.changed(path, source)

    def unlink(self, path):
        os.unlink(self.server + path)
        self.changed(path)

    def rmdir(self, path):
        os.rmdir(self.server + path)
        self.changed(path)

    def chmod(self, path, mode):
        os.chmod(self.server + path, mode)
        self.fetch(path)

    def chown(self, path, uid, gid):
        os.lchown(self.server + path, uid, gid)
        self.fetch(path)

    def utimens(self, path, times=None):
        os.utime(self.server + path, ns=times, follow_symlinks=False)
        self.fetch(path)

    def statfs(self, path):
        status = os.statvfs(self.server)
        return {name: getattr(status, name) for name in dir(status) if name.startswith("f_")}


if __name__ == "__main__":
    server, mount_point, quota = sys.argv[1:]
    os.umask(0)
    # The kernel's own caches are off, so that only those above count.
    uncached = {"attr_timeout": 0, "entry_timeout": 0, "negative_timeout": 0}
    shared = {"allow_other": True, "default_permissions": True, "use_ino": True}
    fusepy.FUSE(
        Client(server, quota, Path(mount_point).name),
        mount_point,
        foreground=True,
        nothreads=True,
        **uncached,
        **shared,
    )
