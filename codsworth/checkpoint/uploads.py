"""A run in a bucket. Training writes to a local copy of its folder, and a thread on each rank uploads from there.

A checkpoint's files go first, then the metrics, and state.json last of all, which makes it count.
"""

import re
import shutil
import stat
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from loguru import logger

from codsworth import bucket
from codsworth import bucket_client as client
from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.checkpoints import OPTIMIZER, STATE
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.schema import Config
from codsworth.distributed import signals
from codsworth.distributed.lease import Lease, leased
from codsworth.distributed.lock import locked
from codsworth.distributed.world import World
from codsworth.errors import UserError


@contextmanager
def in_bucket(cfg: Config, run_dir: RunDir, world: World) -> Iterator[None]:
    """Hold the run, with its copy as the bucket has it. A finished run is only read. Every rank must call this."""

    def refresh() -> None:
        with world.idle():
            bucket.refresh(run_dir.path)
        world.barrier()

    with ExitStack() as held:
        world.on_main(lambda: held.enter_context(locked(run_dir.path, world)))
        refresh()
        world.on_main(run_dir.check_recipe, cfg)
        world.on_main(_check_is_free, run_dir.path)
        if not world.on_main(run_dir.is_finished):
            lease = world.on_main(lambda: held.enter_context(leased(run_dir.path, cfg.run.lease)))
            refresh()  # The last job may have gone on meanwhile.
        if run_dir.exists():  # A callback may append to a file of its own, too.
            bucket.fetch(run_dir.path, "(?!(.*/)?(checkpoints|stores|traces|wandb)/).*")
        world.barrier()
        if not world.on_main(run_dir.is_finished):
            Uploads.current = Uploads(cfg, run_dir, lease, world)
            held.callback(Uploads.current.close)
        yield


def _check_is_free(folder: Path) -> None:
    """A resume fetches whatever lies with the run, so that must not be a corpus or other runs."""
    if (names := bucket.entries(folder) - {"stores"}) and not names & {bucket.LEASE, "provenance.json"}:
        raise UserError(f"{folder / min(names)} exists, and is no part of a run. Choose a run.dir that holds nothing.")


class Uploads:
    current: ClassVar["Uploads | None"] = None

    def __init__(self, cfg: Config, run_dir: RunDir, lease: Lease, world: World) -> None:
        self._settings = cfg.checkpoint
        self._run_dir = run_dir
        self._lease = lease
        self._world = world
        self._thread = ThreadPoolExecutor(1, "upload")
        self._queue: dict[int, tuple[Future, Path]] = {}  # by step
        self._pushed = self._own_files()
        self._has_begun = False
        self._failed = threading.Event()

    def begin(self, step: int) -> None:
        """On rank 0, before the first step: clear the bucket of all that came after `step`, and describe the run."""
        root = self._run_dir.checkpoints
        later = [file for file, of in self._checkpoint_files().items() if of > step]
        for folder in (file.parent for file in later if file.name == STATE):  # It was passed over, and is set aside.
            aside = next(root.glob(f"damaged_{folder.name}.*"), checkpoints.damaged_path(folder))
            for file in (file for file in later if file.parent == folder):
                client.copy(bucket.to_url(file), bucket.to_url(aside / file.name))
        latest = root / checkpoints.LATEST  # An upload by hand may have followed the link. Its state.json is a trial.
        self._lease.remove([latest / STATE, *map(bucket.copy_of, client.listing(bucket.to_url(latest)))])
        self._lease.remove(sorted(later, key=lambda file: file.name != STATE))
        self._push()
        self._has_begun = True

    def add(self, step: int, folder: Path, written: Future | None, decay_start: int | None, prune: bool) -> None:
        """Queue this rank's `folder`. Those that retention would delete anyway leave the queue. All ranks call this."""
        settings = replace(self._settings, keep=1) if signals.agreed(self._world) else self._settings
        kept = set.union(*checkpoints.retention([*self._queue, step], settings, decay_start))
        useless = [one for one in self._queue if prune and one not in kept and self._world.is_main]
        for one in self._world.broadcast([one for one in useless if self._queue[one][0].cancel()]):
            if one in self._queue and self._queue[one][0].cancel():
                shutil.rmtree(self._queue.pop(one)[1], ignore_errors=True)
        if written:
            self._queue[step] = self._thread.submit(self._upload, step, folder, written, decay_start, prune), folder

    def poll(self, block: bool = False) -> None:
        """Raise the error of an upload that failed."""
        for step, (upload, _) in list(self._queue.items()):
            while block and not wait([upload], 1).done:
                self._world.progress()  # The client has a limit of its own.
            if upload.done():
                del self._queue[step]
                upload.result()

    def close(self) -> None:
        Uploads.current = None
        if sys.exception():
            self._failed.set()
        try:
            self.poll(block=True)
            if self._has_begun or not self._world.is_main:
                self._push()
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _upload(self, step: int, folder: Path, written: Future, decay_start: int | None, prune: bool) -> None:
        written.result()
        for file in folder.glob("*"):
            if file.name != STATE:
                self._lease.upload(file, is_final=True, folder=checkpoints.path_of(folder.parent, step))
        if not self._world.is_main:
            return shutil.rmtree(folder, ignore_errors=True)
        wanted = {folder / name for name in checkpoints.peek_state(folder)["files"]}
        while not wanted <= self._checkpoint_files().keys():  # Other ranks may be slower, or lost.
            if self._failed.wait(0.2):
                return
        self._push()  # No checkpoint may be ahead of the metrics.
        self._lease.upload(folder / STATE, is_final=True)
        logger.info(f"Saved {folder}.")
        if prune:
            self._prune(step, decay_start)
        for earlier in (one for one in folder.parent.glob("step_*") if one.name < folder.name):
            for file in set(earlier.iterdir()) - {earlier / STATE}:
                file.unlink()

    def _prune(self, newest: int, decay_start: int | None) -> None:
        """The copy has the state.json of each checkpoint that counts."""
        root = self._run_dir.checkpoints
        whole, weights_only = checkpoints.prune(root, newest, self._settings, decay_start)
        doomed = {
            file: step
            for file, step in self._checkpoint_files().items()
            if step < newest and step not in whole and (step not in weights_only or file.name.startswith(OPTIMIZER))
        }
        for step in weights_only & set(doomed.values()):
            self._lease.upload(checkpoints.path_of(root, step) / STATE)
        self._lease.remove(sorted(doomed, key=lambda file: file.name != STATE))

    def _checkpoint_files(self) -> dict[Path, int]:
        """Those in the bucket, each with its step."""
        files = map(bucket.copy_of, client.listing(bucket.to_url(self._run_dir.checkpoints)))
        return {file: int(found[1]) for file in files if (found := re.fullmatch(r"step_(\d+)", file.parent.name))}

    def _own_files(self) -> dict[Path, tuple[int, float]]:
        """All but the checkpoints, with their sizes and times. Of the other ranks, only logs and traces are kept."""
        pattern = "*" if self._world.is_main else f"*rank{self._world.rank}.*"
        tops = set(self._run_dir.path.glob("[!.]*")) - {self._run_dir.checkpoints, self._run_dir / "lock"}
        found = {}
        for file in (file for top in tops for file in (top, *top.rglob("*")) if file.match(pattern)):
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := file.lstat()).st_mode):
                    found[file] = status.st_size, status.st_mtime
        return found

    def _push(self) -> None:
        """Those that have changed. A run is known by its provenance, exists by its config, and ends by its summary."""
        files = self._own_files()
        order = {"provenance.json": -1, "config.yaml": 1, "summary.json": 2}
        for file in sorted(files, key=lambda file: order.get(file.name, 0)):
            if files[file] != self._pushed.get(file):
                with suppress(FileNotFoundError):  # It was somebody's temporary file.
                    self._lease.upload(file)
        self._pushed = files
